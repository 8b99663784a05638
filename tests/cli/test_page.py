"""The commands on the pages of jobs print what those pages show."""

import doctest
import re
from pathlib import Path

import numpy as np
import pandas as pd

JOBS = Path(__file__).parents[2] / "docs" / "jobs"


def assert_prints_what_it_shows(jaxcl, page, commands):
    steps = re.findall(r"^\$ jaxcl (.*)\n((?:[^$`].*\n)+)", page, re.MULTILINE)
    assert len(steps) == commands
    for command, shown in steps:
        result = jaxcl(command, fails=shown.startswith("error"))
        printed = result.err + result.out
        assert doctest.OutputChecker().check_output(shown, printed, doctest.ELLIPSIS), printed


def test_the_worked_table(jaxcl, data_folder):
    header, *rows = (data_folder / "tables" / "telco_churn.csv").read_text().splitlines(True)
    Path("old.csv").write_text("".join([header, *rows[:5000]]))
    Path("new.csv").write_text("".join([header, *rows[5000:]]))
    assert_prints_what_it_shows(jaxcl, (JOBS / "table.md").read_text(), commands=6)


def test_the_worked_quantiles(jaxcl, data_folder):
    data, page = (
        np.load(data_folder / "forecasts" / "epex.npz"),
        (JOBS / "intervals.md").read_text(),
    )
    days, hours = pd.to_datetime(data["day"].astype(str)), range(24)
    table = pd.DataFrame(
        np.dstack([data["y"], data["forecasts"]]).swapaxes(0, 1).reshape(-1, 5).round(2),
        pd.MultiIndex.from_product([days, hours], names=["date", "hour"]),
        ["price", *"abcd"],
    )
    table.iloc[-24:, 0] = np.nan
    for name, rows in {"old": table[:-8760], "new": table[-8760:], "tomorrow": table[-24:]}.items():
        rows.to_csv(f"{name}.csv")
    assert Path("old.csv").read_text().startswith(re.findall("```text\n([^`]+)", page)[0])
    assert_prints_what_it_shows(jaxcl, page, commands=4)
    exec(re.findall("```python\n([^`]+)", page)[0], variables := {})
    assert (variables["low"] < variables["high"]).sum() == 24
