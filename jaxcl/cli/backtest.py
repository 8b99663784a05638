"""How `evaluate` scores quantiles: by pinball loss and coverage, beside the *plain* quantiles.

Those are the mean forecast plus the quantiles of its latest errors, as most people would try first.
"""

import copy
from typing import Any

import numpy as np
import pandas as pd

from jaxcl._core.codes import ranks, rows_by_code
from jaxcl._host.ids import encode
from jaxcl._host.notices import warn
from jaxcl.cli.findings import Facts, Findings, Section, counted
from jaxcl.estimators.quantile_state import NEW_SERIES, RECENT_ROWS
from jaxcl.evaluation.intervals import plain_quantiles
from jaxcl.quantiles import pinball
from jaxcl.quantiles.scores import covered, nominal_coverage
from jaxcl.tables.forecasts import plain_forecast, read_times

ROWS_DRAWN = 60  # in the fan chart


def backtest(model: Any, was_learned: bool, X: Any, y: Any, series: Any, time: Any) -> Findings:
    """Predict each of some rows in time order before a copy of the model learns it, and score that.

    A series that has had any of the rows begins afresh, as all do if this table `was_learned`.
    """
    (names, codes), members = encode(series, "series", len(y)), model.state_.members
    levels, times = model.state_.options["quantiles"], read_times(time, len(y))
    mean, seen = plain_forecast(X.to_numpy()), []
    for at, rows in rows_by_code(codes):
        start, errors = None if times is None else times[rows[0]], y[rows] - mean[rows]
        if (old := members.get(names[at])) and (was_learned or old.overlaps(start, errors)):
            seen.append(names[at])
    if seen:
        warn(f"the model has learned such rows, so {counted(len(seen), 'series')} began afresh")
    own = copy.copy(model).forget(*seen).predict_then_learn(X, y, series, time=time)
    earlier = np.array([each.errors for each in members.without(seen).get_each(names, NEW_SERIES)])
    plain = plain_quantiles(mean, y, codes, earlier, levels, model.delay)
    plain = np.where(np.isnan(plain), own, plain)  # A row with no forecast counts for neither.

    scores, by_level = pd.DataFrame(), pd.DataFrame({"quantile": levels})
    for prefix, predicted in {"": own, "plain_": plain}.items():
        losses = pinball(predicted, y, levels)
        scores[f"{prefix}loss"], scores[f"{prefix}coverage"] = losses.mean(1), covered(predicted, y)
        by_level[f"{prefix}loss"] = losses.mean(0)
        by_level[f"{prefix}below"] = (y[:, None] <= predicted).mean(0)
    by_series = scores.groupby(codes).mean()
    by_series.insert(0, "rows", np.bincount(codes))
    by_series.insert(0, "series", pd.Series(names, dtype=object))
    facts = {"rows": len(y), **scores.mean(), "nominal_coverage": (aim := nominal_coverage(levels))}
    facts |= {"quantiles": by_level.to_dict("records"), "series": by_series.to_dict("records")}

    wins = (by_series["loss"] < by_series["plain_loss"]).sum()
    lines = [
        f"{counted(len(y), 'row')}, each predicted before it was learned: {score_text(facts)}.",
        f"The plain errors' quantiles: {score_text(facts, 'plain_')}.",
        f"They are the mean forecast plus the quantiles of its last {RECENT_ROWS} errors.",
        f"The model has the lower loss in {wins:,} of {counted(len(names), 'series')}.",
    ]
    when = ranks(codes) if time is None else time
    drawn = np.flatnonzero(codes == (longest := by_series["rows"].argmax()))[-ROWS_DRAWN:]
    title = "The latest rows" + ("" if series is None else f" of series {names[longest]}")
    hits = {"the model": scores["coverage"], "plain errors": scores["plain_coverage"]}
    sections = [
        Section(title, [], [], picture=lambda x: x.fan(y[drawn], own[drawn], levels, when[drawn])),
        Section("Coverage over time", [], [], picture=lambda x: x.coverage(hits, aim, when)),
        table_of("By quantile, with the share of outcomes below", facts["quantiles"]),
        table_of("By series", facts["series"]),
    ]
    return Findings(facts, lines, sections)


def score_text(facts: Facts, prefix: str = "") -> str:
    """Return text such as "pinball loss 4.21, coverage 79.5% (it should be 80%)"."""
    aim = f"(it should be {100 * facts['nominal_coverage']:g}%)"
    loss, coverage = facts[f"{prefix}loss"], facts[f"{prefix}coverage"]
    return f"pinball loss {loss:.4g}, coverage {coverage:.1%} {aim}"


def table_of(title: str, records: list[Facts]) -> Section:
    """Return a table with a row for each record. Its losses are numbers, and not percentages."""
    rows = [[f"{x:.4g}" if "loss" in name else x for name, x in each.items()] for each in records]
    return Section(title, [name.replace("_", " ") for name in records[0]], rows)
