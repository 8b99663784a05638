"""Chooses a rule's settings, temperature, forecast and task weights on held-out folds. Private.

A candidate is fitted without one fold, and scored on that fold's kept rows. If no rows were kept
it is scored on *surrogates*: made-up rows that have the fold's means and covariances. Tasks and
classes are integers here, and arrays are NumPy's, except in OSCL and in tuning task weights.

    search = search_for(statistics, request)
    selection = search.select(None, known=False)
    rule = search.rule(selection.choice.settings, task=None)

| Files | Job |
| --- | --- |
| `choice` | what was asked and what was found, as saved data |
| `search`, `kernel_search`, `vote_search` | which candidates to try, for each kind of statistics |
| `held_out` | which rows to learn, and which to judge by |
| `trial` | the best candidate and its outcomes, on real rows and on surrogates |
| `calibration`, `forecast`, `novelty` | what users are told |
| `weighting`, `proxies`, `comparison` | task weights |
"""

from jaxcl.rules.registry import FAMILIES
from jaxcl.selection import choice, kernel_search
from jaxcl.selection.search import MomentSearch, Search
from jaxcl.stats.summary import Statistics


def search_for(statistics: Statistics, request: choice.Request) -> Search:
    """Set up the search for the rule that a request names. Nothing is tried yet."""
    if FAMILIES[request.rule].votes:
        from jaxcl.selection.vote_search import VoteSearch  # It loads optax.

        return VoteSearch(statistics, request)
    if FAMILIES[request.rule].learns_from == "fourier":
        return kernel_search.KernelSearch(statistics, request)
    return MomentSearch(statistics, request)
