"""The commands on the page about tables print what it shows."""

import doctest
import re
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "jobs" / "table.md"


def test_the_worked_table(jaxcl, data_folder):
    header, *rows = (data_folder / "tables" / "telco_churn.csv").read_text().splitlines(True)
    Path("old.csv").write_text("".join([header, *rows[:5000]]))
    Path("new.csv").write_text("".join([header, *rows[5000:]]))
    steps = re.findall(r"^\$ jaxcl (.*)\n((?:[^$`].*\n)+)", PAGE.read_text(), re.MULTILINE)
    assert len(steps) == 6
    for command, shown in steps:
        result = jaxcl(command, fails=shown.startswith("error"))
        printed = result.err + result.out
        assert doctest.OutputChecker().check_output(shown, printed, doctest.ELLIPSIS), printed
