"""The commands' view of a `QuantileEnsemble`."""

from typing import Any

from jaxcl._host.ids import listing
from jaxcl.cli.adapters.base import Adapter
from jaxcl.cli.findings import Findings, bad_statuses, counted
from jaxcl.tables.series import ForecastColumns, check_series_are_named

DIGITS = 12  # These hide most of float32's noise, and still tell 1e9 + 0.01 from 1e9.


class QuantileAdapter(Adapter):
    """Quantiles of a number, for each of many series."""

    kind = "QuantileEnsemble"
    uses = frozenset(
        {"learn", "predict", "report", "evaluate", "merge"}
        | {"--quantiles", "--series", "--series-name", "--time", "--time-format"}
    )
    owner = "series"
    inputs = ForecastColumns

    def rows(self) -> int:
        """Return the number of rows that were learned."""
        return sum(each.rows for each in self.state.members.values()) if self.state else 0

    def answer_names(self, probabilities: bool) -> list[str]:
        """Name a column for each quantile, such as `q0.1`."""
        return [f"q{level}" for level in self.state.options["quantiles"]]

    def answers(self, X: Any, whose: dict[str, Any], probabilities: bool) -> list[list[Any]]:
        """Return a column for each quantile."""
        check_series_are_named(self.owners, whose.get("series"))
        columns = self.model.predict(X, **whose).T.tolist()
        return [[float(f"{value:.{DIGITS}g}") for value in column] for column in columns]

    def summary(self) -> str:
        """Count the series, and name the forecasts."""
        names = listing(self.state.columns.headings)
        return f"{counted(len(self.owners), 'series')}, with the forecasts {names}"

    def report(self) -> Findings:
        """Give each series' loss, coverage and status."""
        from jaxcl.cli.backtest import score_text, table_of
        from jaxcl.quantiles import Status, scores

        summary, rows = self.model.summary(), self.rows()
        series = summary.reset_index().to_dict("records")
        levels, window = self.state.options["quantiles"], self.state.options["window"]
        facts = {"rows": rows, "quantiles": levels, "window": window, "series": series}
        facts |= dict(summary["rows"] @ summary[["loss", "coverage"]] / rows)
        facts["nominal_coverage"] = scores.nominal_coverage(levels)
        lines = [
            f"{counted(rows, 'row')} of {self.summary()}.",
            f"Quantiles: {listing(levels, 99)}. Window: {window}.",
            f"Predicting each row before learning it: {score_text(facts)}.",
        ]
        bad = [(x["series"], Status(x["status"]).message) for x in series if x["status"]]
        return Findings(facts, lines, [*bad_statuses("series", bad), table_of("Series", series)])
