"""How every Gaussian rule that the default chooses among would have fared."""

from jaxcl.rules import registry
from jaxcl.selection.choice import Settings
from jaxcl.selection.search import in_groups, scores


def errors(model, X, y):
    """Return the error on these rows of each discriminant, and of mixtures with both targets."""
    predictor = model.predictor()
    predictor.describe_rule()  # This makes it choose.
    search, chosen = predictor.search, predictor.fitted.selection.choice
    folds, X = search.folds, search.view.standardised(X)
    linear = registry.module("discriminant").candidates(folds.whole, None)
    among = [Settings.of("discriminant", **each) for each in linear]
    for target in ("identity", "variance"):
        like = (chosen.baseline or chosen.settings).but(target=target)
        among += search.mixtures("mixture", like, search.affordable_kinds())
    found = {}
    for joined, alike in in_groups(among, folds.whole.features).items():
        scorer = search.fit(joined, folds.whole)(None)
        answers = scores(scorer, X, None, search.present).argmax(-1).reshape(len(alike), -1)
        found |= dict(zip(alike, (model.classes_[answers] != y).mean(1).tolist(), strict=True))
    return found
