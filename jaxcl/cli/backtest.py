"""How `evaluate` scores quantiles: by pinball loss and coverage, beside the *plain* quantiles.

Those are the mean forecast plus the quantiles of its latest errors, as most people would try first.
"""

import copy
from typing import Any

import numpy as np
import pandas as pd

from jaxcl._core.codes import ranks
from jaxcl._host.ids import encode
from jaxcl._host.notices import warn
from jaxcl.cli.findings import Facts, Findings, Section, counted
from jaxcl.estimators.quantile_state import ERRORS_KEPT, Series, covered, mean_forecast, tallies_of
from jaxcl.quantiles import pinball
from jaxcl.tables.forecasts import read_times
from jaxcl.tables.series import History

ROWS_DRAWN = 60  # in the fan chart
MOST_SPANS, SPAN_ROWS = 30, 50  # in the chart of coverage. Fewer rows would show only noise.


def backtest(model: Any, history: History, was_learned: bool) -> Findings:
    """Predict each row before a copy of the model learns it, and score those predictions."""
    X, y, series, time = history
    (names, codes), model = encode(series, "series", len(y)), copy.copy(model)
    levels = np.array(model.state_.options["quantiles"])
    is_late = model.state_.is_late(names, codes, read_times(time, len(y))) | was_learned
    members = model.state_.members
    if seen := {names[at] for at in np.unique(codes[is_late]) if names[at] in members}:
        warn(f"the model has learned these times, so {counted(len(seen), 'series')} began afresh")
    before = tallies_of(members.without(seen).get_each(names, Series()))
    own = model.forget(*seen).predict_then_learn(X, y, series, time=time)
    plain = _plain_quantiles(before, codes, mean_forecast(X.to_numpy()), y, levels, model.delay)
    plain = np.where(np.isnan(plain), own, plain)  # A row with no forecast counts for neither.

    scores, by_level = pd.DataFrame(), pd.DataFrame({"quantile": levels})
    for prefix, predicted in {"": own, "plain_": plain}.items():
        losses = pinball(predicted, y, levels)
        scores[f"{prefix}loss"], scores[f"{prefix}coverage"] = losses.mean(1), covered(predicted, y)
        by_level[f"{prefix}loss"] = losses.mean(0)
        by_level[f"{prefix}below"] = (y[:, None] <= predicted).mean(0)
    by_series = scores.groupby(codes).mean()
    by_series["series"], by_series["rows"] = pd.Series(names, dtype=object), np.bincount(codes)
    facts = {"rows": len(y), **scores.mean(), "nominal_coverage": nominal_coverage(levels)}
    facts |= {"quantiles": by_level.to_dict("records"), "series": by_series.to_dict("records")}

    wins = (by_series["loss"] < by_series["plain_loss"]).sum()
    lines = [
        f"{counted(len(y), 'row')}, each predicted before it was learned: {score_text(facts)}.",
        f"The plain errors' quantiles: {score_text(facts, 'plain_')}.",
        f"They are the mean forecast plus the quantiles of its last {ERRORS_KEPT} errors.",
        f"The model has the lower loss in {wins:,} of {counted(len(names), 'series')}.",
    ]
    when = ranks(codes) if time is None else time
    drawn = np.flatnonzero(codes == (longest := by_series["rows"].argmax()))[-ROWS_DRAWN:]
    title = "The latest rows" + ("" if series is None else f" of series {names[longest]}")
    sections = [
        Section(title, [], [], picture=lambda x: x.fan(y[drawn], own[drawn], levels, when[drawn])),
        _coverage_over_time(scores, when, facts["nominal_coverage"]),
        table_of("By quantile, with the share of outcomes below", "quantile", facts["quantiles"]),
        table_of("By series", "series", facts["series"]),
    ]
    return Findings(facts, lines, sections)


def nominal_coverage(levels: Any) -> float:
    """Return the share of outcomes that should be `covered` by quantiles of these levels."""
    return round(float(np.ptp(levels) or levels[0]), 12)


def score_text(facts: Facts, prefix: str = "") -> str:
    """Return text such as "pinball loss 4.21, coverage 79.5% (it should be 80%)"."""
    aim = f"(it should be {100 * facts['nominal_coverage']:g}%)"
    loss, coverage = facts[f"{prefix}loss"], facts[f"{prefix}coverage"]
    return f"pinball loss {loss:.4g}, coverage {coverage:.1%} {aim}"


def table_of(title: str, key: str, records: list[Facts]) -> Section:
    """Return a table with a row for each record. Its losses are numbers, and not percentages."""
    known = ("rows", "loss", "plain_loss", "coverage", "plain_coverage", "below", "plain_below")
    names = [name for name in known if name in records[0]]
    rows = [[x[key], *(f"{x[n]:.4g}" if "loss" in n else x[n] for n in names)] for x in records]
    return Section(title, [key, *(name.replace("_", " ") for name in names)], rows)


def _plain_quantiles(
    tallies: np.ndarray, codes: np.ndarray, mean: np.ndarray, y: Any, levels: Any, delay: int
) -> np.ndarray:
    """Return each row's plain quantiles. Each series starts with the errors in its tally."""
    oldest_first = (tallies["rows"][:, None] + range(ERRORS_KEPT)) % ERRORS_KEPT
    earlier = np.take_along_axis(tallies["errors"], oldest_first, 1).ravel()
    codes = np.r_[np.arange(len(tallies)).repeat(ERRORS_KEPT), codes]
    known = pd.Series(np.r_[earlier, y - mean]).groupby(codes).shift(1 + delay)
    windows = known.groupby(codes).rolling(ERRORS_KEPT, min_periods=1)
    found = [windows.quantile(x).droplevel(0).sort_index().iloc[len(earlier) :] for x in levels]
    return mean[:, None] + np.nan_to_num(np.transpose(found))


def _coverage_over_time(scores: pd.DataFrame, when: np.ndarray, nominal: float) -> Section:
    """Return a picture of the coverage of all series together, in some spans of time."""
    spans = min(MOST_SPANS, len(when) // SPAN_ROWS + 1)
    span = np.sort(when).searchsorted(when) * spans // len(when)
    means = scores.assign(when=when).groupby(span).mean()
    curves = {"the model": means["coverage"], "plain errors": means["plain_coverage"]}
    drawn = curves, nominal, means["when"]
    return Section("Coverage over time", [], [], picture=lambda plots: plots.coverage(*drawn))
