"""How every Gaussian rule that the default chooses among would have fared."""

import itertools

from jaxcl.rules import registry
from jaxcl.selection import mixtures
from jaxcl.selection.choice import Settings
from jaxcl.selection.search import scores


def errors(model, X, y):
    """Return the error on these rows of each discriminant, and of mixtures with both targets."""
    predictor = model.predictor()
    predictor.describe_rule()  # This makes it choose.
    search, chosen = predictor.search, predictor.fitted.selection.choice
    folds, X = search.folds, search.view.standardised(X)
    linear = registry.module("discriminant").candidates(folds.whole, None)
    groups = [[Settings.of("discriminant", **each)] for each in linear]
    kinds = mixtures.affordable_kinds(folds, strangers=False)
    for target in ("identity", "variance"):
        like = (chosen.baseline or chosen.settings).but(target=target)
        among = mixtures.candidates("mixture", folds, like, kinds, None)
        groups += [list(x) for _, x in itertools.groupby(among, lambda x: x.linear_part)]
    found = {}
    for alike in groups:
        scorer = search.fit(mixtures.together(alike, folds.whole.features), folds.whole)
        answers = scores(scorer, X, None, search.present).argmax(-1).reshape(len(alike), -1)
        found |= dict(zip(alike, (model.classes_[answers] != y).mean(1).tolist(), strict=True))
    return found
