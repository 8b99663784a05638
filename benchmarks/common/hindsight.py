"""How every Gaussian rule that the default chooses among would have fared."""

import itertools

from jaxcl.rules.families import FAMILIES

from jaxcl.selection import search, sizes
from jaxcl.selection.choice import Settings


def errors(model, X, y):
    """The error on these rows, by settings: the discriminants, and mixtures with both targets."""
    predictor = model._predictor()
    method, chosen = predictor.method, predictor.choice(None)
    whole, X = method.folds.whole, method.view.standardised(X)
    linear = FAMILIES["discriminant"].candidates(whole, None)
    families = [[Settings.of("discriminant", **each)] for each in linear]
    for target in ("identity", "variance"):
        like = (chosen.baseline or chosen.settings).but(target=target)
        mixtures = method._search.mixtures(like, sizes.mixture_kinds(method.folds, False))
        families += [list(x) for _, x in itertools.groupby(mixtures, lambda x: x.linear_part)]
    found = {}
    for alike in families:
        scorer = search.fit(search.together(alike, whole.features), whole)
        answers = search.scores(scorer, X, None, method.present).argmax(-1).reshape(len(alike), -1)
        found |= dict(zip(alike, (model.classes_[answers] != y).mean(1).tolist(), strict=True))
    return found
