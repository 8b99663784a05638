"""The values of OSCL's options. They stand here so that checking them need not load optax."""

SPANS = ("pair", "all")
CONTRASTS = ("one-vs-one", "one-vs-all")
PRIORS = ("equal", "counts")
CORRECTIONS = ("trace", "halves", "none")
PLACEMENTS = ("optimal", "midpoint", "zero")
OPTIMIZERS = ("lbfgs", "adam", "sgd")
