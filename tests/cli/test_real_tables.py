"""Tables with categories and gaps, as the commands read them."""

import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from jaxcl import ContinualClassifier

random = np.random.default_rng(0)
Y = random.integers(2, size=80)
TABLE = pd.DataFrame(
    {
        "size": np.where(random.random(80) < 0.2, np.nan, (random.normal(size=80) + Y).round(2)),
        "colour": np.array(["red", "green", None])[(Y + random.integers(2, size=80))],
        "member": np.where(random.random(80) < 0.5, "Yes", "No"),
        "kind": np.array(["a", "b"])[Y],
    }
)
X = TABLE.drop(columns="kind")
BLANK = {"colour": ""}  # Among categories, only an empty cell is a gap.


def chances(result):
    return pd.read_csv(io.StringIO(result.out))["p(b)"]


@pytest.mark.parametrize(
    ("write", "flags"),
    [
        (lambda t: t.to_csv("t", index=False), ""),
        (lambda t: t.fillna(BLANK).to_csv("t", index=False, na_rep="?", sep=";", decimal=","), ""),
        (lambda t: t.fillna(BLANK).to_csv("t", index=False, na_rep=" NA"), ""),
        (lambda t: t.to_csv("t", index=False, header=False, encoding="utf-8-sig"), "--no-header"),
        (lambda t: t.to_json("t", orient="records", lines=True), ""),
        (lambda t: t.to_parquet("t"), ""),
        (lambda t: (t.to_excel("t.xlsx", index=False), Path("t.xlsx").rename("t")), ""),
    ],
)
def test_every_format_gives_pythons_model(jaxcl, write, flags):
    write(TABLE)
    told = jaxcl(f"learn m t --label {4 if flags else 'kind'} {flags}").err
    assert told.count("Columns:") == 1
    assert flags or "numbers: 'size'; categories: 'colour' (2), 'member' (2); with gaps" in told
    expected = ContinualClassifier(missing="impute").fit(X, Y).predict_proba(X)[:, 1]
    assert_allclose(chances(jaxcl(f"predict m t --probabilities {flags}")), expected, atol=1e-5)


def test_a_category_may_come_later_or_never(jaxcl):
    late = TABLE["colour"] == "green"
    for name, rows in [("early", ~late), ("late", late), ("all", late | ~late)]:
        TABLE[rows].to_csv(name, index=False)
    jaxcl("learn m early --label kind")
    assert jaxcl("predict m late").err.count("'green' in column 'colour'") == 1
    jaxcl("learn m late --label kind")
    jaxcl("learn whole all --label kind")
    assert_allclose(
        *(chances(jaxcl(f"predict {x} all --probabilities")) for x in ("m", "whole")), atol=1e-3
    )
    TABLE.dropna().to_csv("full", index=False)
    jaxcl("learn n full --label kind")
    assert "never learned in 'size'" in jaxcl("predict n all").err
    TABLE.assign(colour="Red").to_csv("shouted", index=False)
    assert "look alike" in jaxcl("learn m shouted --label kind").err


def test_one_message_names_every_column_that_cannot_be_learned(jaxcl):
    rows = range(len(TABLE))
    TABLE.assign(
        day="31/01/2024",
        note=[f"it is row number {row}" for row in rows],
        code=[f"c-{row}" for row in rows],
        age=["12x" if row == 7 else "3" for row in rows],
    ).to_csv("t")
    message = jaxcl("learn m t --label kind", fails=True).err
    for part in [
        "'#1'",
        "--ignore 'day'",
        "--text 'note'",
        "--categorical 'code'",
        "row 9, column 'age'",
    ]:
        assert part in message


def test_counters_codes_missing_headers_and_strict_reading(jaxcl):
    TABLE.assign(line=range(80), area=Y * 7).to_csv("t", index=False)
    told = jaxcl("learn m t --label kind --categorical AREA").err
    assert ("--ignore 'line'" in told, "'area' (2)" in told) == (True, True)
    assert "is missing" in jaxcl("learn n t --label kind --set missing=error", fails=True).err
    Path("bare").write_text("9,8,1,0\n7,4,2,1\n5,5,5,0\n")
    for label in (4, 3):
        assert "--no-header" in jaxcl(f"learn n bare --label {label}", fails=True).err
