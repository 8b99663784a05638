"""Tables with categories, gaps and text, by the commands alone, beside scikit-learn."""

import io
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from benchmarks.common import harness
from jaxcl import datasets


class Table(NamedTuple):
    """Where one is, and how to read it."""

    files: list[str]  # all rows, or the training and the test rows
    label: str
    source: str
    ignored: tuple[str, ...] = ()


TABLES = {
    "penguins": Table(["tables/penguins.csv"], "species", "mwaskom/seaborn-data"),
    # Columns 23 and 25 to 28 tell the outcome, and 3 is the horse's number.
    "horse colic": Table(
        ["tables/horse_colic.csv"], "24", "jbrownlee/Datasets", ("3", "23", "25", "26", "27", "28")
    ),
    "the same, every column": Table(["tables/horse_colic.csv"], "24", "jbrownlee/Datasets"),
    "telco churn": Table(
        ["tables/telco_churn.csv"], "Churn", "IBM/telco-customer-churn-on-icp4d", ("customerID",)
    ),
    "adult": Table(["tables/adult_train.csv", "tables/adult_test.csv"], "15", "jbrownlee/Datasets"),
    "Banking77": Table(
        ["text/banking77_train.csv", "text/banking77_test.csv"],
        "label",
        "PolyAI-LDN/task-specific-datasets",
    ),
}
SETTINGS = {
    "default": [],
    "keep_rows=100": ["--set", "keep_rows=100"],
    "kernel": ["--set", "rule=kernel"],
}


def splits(table, arguments):
    """Training and test rows, with every cell as it is typed."""
    frames = []
    for folder, name in (file.split("/") for file in table.files):
        if not (path := datasets.locate(arguments.data, folder) / name).is_file():
            raise FileNotFoundError(f"{path} is missing. See https://github.com/{table.source}.")
        header = None if table.label.isdecimal() else 0
        frames.append(pd.read_csv(path, header=header, dtype=str, keep_default_na=False))
    if len(frames) == 2:
        return [frames]
    folds = KFold(5, shuffle=True, random_state=0).split(frames[0])
    return [[frames[0].iloc[rows] for rows in pair] for pair in folds][: arguments.folds]


def by_commands(table, train, test, options):
    def jaxcl(*words):
        command = [sys.executable, "-m", "jaxcl", *words, *["--no-header"] * bare]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout

    bare = table.label.isdecimal()
    options = [*options, *(x for name in table.ignored for x in ("--ignore", name))]
    with tempfile.TemporaryDirectory() as folder:
        model, old, new = (Path(folder, name) for name in ("model", "old.csv", "new.csv"))
        train.to_csv(old, index=False, header=not bare)
        test.to_csv(new, index=False, header=not bare)
        jaxcl(
            "learn",
            model,
            old,
            "--label",
            table.label,
            *options,
            *["--text", "text"] * ("text" in train),
        )
        return pd.read_csv(io.StringIO(jaxcl("predict", model, new)), dtype=str)["prediction"]


def typed(table, train, test):
    """Features as pandas reads them, and labels."""
    both = pd.read_csv(
        io.StringIO(pd.concat([train, test]).to_csv(index=False)),
        na_values="?",
        skipinitialspace=True,
    )
    both.columns = [str(int(name) + 1) if name.isdecimal() else name for name in both]
    y = both.pop(table.label).astype(str).str.rstrip(".").to_numpy()
    X = both.drop(columns=list(table.ignored))
    return X.astype(dict.fromkeys(X.select_dtypes(exclude="number"), "category")), y


def peers():
    numbers = make_pipeline(SimpleImputer(add_indicator=True), StandardScaler())
    one_hot = make_column_transformer(
        (numbers, make_column_selector(dtype_include="number")),
        remainder=OneHotEncoder(handle_unknown="ignore", sparse_output=False),
    )
    tuned = GridSearchCV(LogisticRegression(max_iter=1000), {"C": [0.01, 0.1, 1, 10]})
    return make_pipeline(one_hot, tuned), HistGradientBoostingClassifier(random_state=0)


def main(arguments):
    columns = "table", *SETTINGS, "logistic regression", "boosted trees"
    row = harness.table("Accuracy in %", *columns)
    for name in arguments.tables:
        table, scores = TABLES[name], []
        for train, test in splits(table, arguments):
            (X, y), cut = typed(table, train, test), len(train)
            found = [by_commands(table, train, test, options) for options in SETTINGS.values()]
            if "text" not in X:
                found += [peer.fit(X[:cut], y[:cut]).predict(X[cut:]) for peer in peers()]
            scores.append([np.mean(np.asarray(each) == y[cut:]) for each in found])
        cells = [*map(harness.percent, np.mean(scores, 0))]
        row(name, *cells, *[""] * (len(columns) - 1 - len(cells)))


if __name__ == "__main__":
    harness.run(
        main,
        quick={"tables": ["penguins", "telco churn"], "folds": 1},
        tables=list(TABLES),
        folds=5,
    )
