"""Chooses a rule's settings, temperature, forecast and task weights on held-out folds. Private.

A candidate is fitted without one fold, and scored on that fold's kept rows. If no rows were kept
it is scored on *surrogates*: made-up rows that have the fold's means and covariances. Tasks and
classes are integers here, and arrays are NumPy's, except in OSCL and in the tuning of weights.

    search = search_for(statistics, request)
    selection = choose(search, None, known=False)
    rule = search.rule(selection.choice.settings, task=None)

| Files | Job |
| --- | --- |
| `choice` | what was asked and what was found, as saved data |
| `search`, `*_search` | which candidates to try, for each kind of statistics |
| `folds`, `held_out` | which rows to learn, and which to judge by |
| `mixtures`, `few_rows`, `ridge_formulas`, `grid` | what those searches need |
| `trial`, `modelled`, `calibration` | the best candidate, its temperature and its outcomes |
| `margins`, `spread` | how real rows differ from surrogates |
| `forecast`, `sets`, `novelty` | what users are told |
| `judges`, `weighting`, `proxies` | task weights |
"""

import importlib
from dataclasses import replace

from jaxcl.rules.registry import FAMILIES
from jaxcl.selection.choice import Extent, Request, Selection
from jaxcl.selection.search import Search
from jaxcl.stats.statistics import Statistics

# The search for each kind of statistics. Each loads on first use, since the last needs optax.
SEARCHES = {
    "moments": ("moment_search", "MomentSearch"),
    "fourier": ("kernel_search", "KernelSearch"),
    "contrasts": ("vote_search", "VoteSearch"),
}


def search_for(statistics: Statistics, request: Request) -> Search:
    """Set up the search for the rule that a request names. Nothing is tried yet."""
    module, name = SEARCHES[FAMILIES[request.rule].learns_from]
    return getattr(importlib.import_module(f"{__name__}.{module}"), name)(statistics, request)


def choose(search: Search, earlier: Selection | None, *, known: bool) -> Selection:
    """Choose for an unknown task, and also for a `known` one, unless `earlier` already has."""
    selection = earlier or Selection(Extent.of(search.statistics), search.choose())
    if known and selection.known is None:
        return replace(selection, known=search.choose_known(selection.choice))
    return selection
