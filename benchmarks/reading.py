"""What each further row of a numeric CSV costs `jaxcl learn`, beside `pandas.read_csv`.

Each is timed on a table and on one four times as long. The difference leaves out what is paid
only once, such as choosing a rule and saving the model. It runs on one core, since pandas reads
on several and jaxcl does not.
"""

import contextlib
import csv
import functools
import io
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.common import harness
from jaxcl.cli.commands.learn import learn

STYLES = {
    "6 digits": {"float_format": "%.6g"},
    "17 digits": {},
    "numbers for labels": {"float_format": "%.6g"},
    "quoted labels": {"quoting": csv.QUOTE_NONNUMERIC},
    "semicolons and decimal commas": {"float_format": "%.6g", "sep": ";", "decimal": ","},
}


def learn_afresh(table):
    model = table.with_suffix(".jaxcl")
    model.unlink(missing_ok=True)
    with contextlib.redirect_stderr(io.StringIO()):
        learn(model, str(table), "label", settings=["rule=ridge"])


def main(arguments):
    random = np.random.default_rng(0)
    y = random.integers(5, size=arguments.rows)
    X = random.normal(size=(arguments.rows, arguments.columns)) + y[:, None]
    frame = pd.DataFrame(X).add_prefix("x")
    title = f"Microseconds for each further row of {arguments.columns} numbers and a label"
    row = harness.table(title, "file", "pandas.read_csv", "jaxcl learn", "ratio")
    with tempfile.TemporaryDirectory() as folder:
        for style in arguments.styles:
            options, calls = STYLES[style], {}
            frame["label"] = y if style == "numbers for labels" else np.array(list("abcde"))[y]
            header, body = frame.to_csv(index=False, **options).split("\n", 1)
            marks = {name: options[name] for name in ("sep", "decimal") if name in options}
            for copies in (1, 4):
                table = Path(folder) / f"{copies}.csv"
                table.write_text(f"{header}\n{body * copies}")
                calls["pandas", copies] = functools.partial(pd.read_csv, table, **marks)
                calls["jaxcl", copies] = functools.partial(learn_afresh, table)
            took = harness.race(calls)
            theirs, ours = (
                1e6 * (took[name, 4] - took[name, 1]) / (3 * arguments.rows)
                for name in ("pandas", "jaxcl")
            )
            row(style, f"{theirs:.2f}", f"{ours:.2f}", f"{ours / theirs:.1f}")


if __name__ == "__main__":
    quick = {"rows": 2**15, "styles": ["6 digits"]}
    harness.run(main, quick=quick, one_core=True, rows=2**17, columns=20, styles=list(STYLES))
