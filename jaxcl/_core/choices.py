"""OSCL's options, where the estimator can check them without loading optax."""

SPANS = ("pair", "all")
CONTRASTS = ("one-vs-one", "one-vs-all")
PRIORS = ("equal", "counts")
CORRECTIONS = ("trace", "halves", "none")
PLACEMENTS = ("optimal", "midpoint", "zero")
OPTIMIZERS = ("lbfgs", "adam", "sgd")
