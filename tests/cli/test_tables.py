"""Tables as people save them: the clean file's model, or a message that names the cause."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from jaxcl import load
from jaxcl.tables.readers import _table

CLEAN = "größe,mass,kind\n0.5,1250.25,007\n-1.5,2,NA\n2.25,3,None\n4,5.5,1.0\n7,8,1\n"
SEMICOLONS = CLEAN.replace(",", ";")
VARIANTS = {
    "semicolons and decimal commas": SEMICOLONS.replace("1250", "1.250")
    .replace(".5", ",5")
    .replace(".25;", ",25;")
    .encode(),
    "tabs": CLEAN.replace(",", "\t").encode(),
    "BOM and CRLF": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "UTF-16": CLEAN.encode("utf-16"),
    "Windows-1252": CLEAN.encode("cp1252"),
    "empty rows": CLEAN.replace("\n", "\n\n,,\n").encode(),
    "title": f"Measurements, week 3,\n\n{CLEAN}".encode(),
    "padding and case": CLEAN.replace(",", " , ")
    .replace("mass", "MASS")
    .replace("kind", "Kind")
    .encode(),
    "trailing separators": CLEAN.replace("\n", ",\n").encode(),
    "spaced thousands": CLEAN.replace("1250", "1\xa0250").encode(),
    "thousands": CLEAN.replace("1250.25", '"1,250.25"').encode(),
}


def means(path):
    return [part.mean for _, part in sorted(load(path).state_.store.parts.items())]


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_variant_gives_the_clean_files_model(jaxcl, variant):
    jaxcl("learn clean - --label kind", CLEAN.encode())
    jaxcl("learn other - --label kind", VARIANTS[variant])
    assert load("other").classes_.tolist() == ["007", "1", "1.0", "NA", "None"]
    assert load("other").feature_names_in_[0] == "größe"
    assert_array_equal(means("other"), means("clean"))
    assert jaxcl("predict clean -", VARIANTS[variant]).out.split() == [
        "prediction",
        "007",
        "NA",
        "None",
        "1.0",
        "1",
    ]


@pytest.mark.parametrize("kind", ["npz", "parquet", "csv"])
def test_every_format_in_chunks(jaxcl, monkeypatch, kind):
    monkeypatch.setattr(_table, "MOST_ROWS", 7)
    y = np.arange(30) % 3
    X = np.random.default_rng(0).normal(size=(30, 2)) + 20 * y[:, None]
    frame = pd.DataFrame(X, columns=["X0", "X1"]).assign(y=y)
    np.savez_compressed("data.npz", X=X, y=y, names=["a", "b"])
    frame.to_parquet("data.parquet")
    frame.to_csv("data.csv", index=False)
    jaxcl(f"learn model data.{kind} --label y")
    jaxcl("learn model data.csv --label y --again")
    assert load("model").counts_.tolist() == [[20, 20, 20]]
    assert jaxcl("predict model data.npz").out.split()[1:] == y.astype(str).tolist()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b,kind\n1,2,x\n3,4,y\n5,six,x\n", "bad.csv, row 4, column 'b': 'six' is not a number"),
        ("a,b,kind\n1,2024-01-02,x\n", "--ignore 'b'"),
        ("a,b,kind\n1,2,x\n\n-,4,y\n", "row 4, column 'a': '-' is not a number"),
        ("a,b,kind\n1,inf,x\n", "row 2, column 'b': inf is too large"),
        ("a,b,kind\n1,2,\n", "row 2, column 'kind': the value is missing"),
        ("a,b,kind\n1,2,x\n1,2,#N/A\n", "row 3, column 'kind': #N/A is an error"),
        ("a,b,kind\n1,2,x\n1,2\n", "row 3: it has 2 cells"),
        ('a,b,kind\n1,2,"x\n1,2,y\n', "bad quoting"),
        ("a;b;kind\n1,250;2;x\n", "--decimal"),
        ("a,kind\n1,x\n", "no column 'b'"),
        ("a,b,c,kind\n1,2,3,x\n", "no column 'c'. Leave it out with --ignore"),
        ("a,b,kind\n", "has no rows"),
        ("", "is empty"),
    ],
)
def test_a_bad_table_is_one_message_and_leaves_the_model_untouched(
    jaxcl, monkeypatch, text, message
):
    monkeypatch.setattr(_table, "MOST_ROWS", 2)
    jaxcl("learn model - --label kind", b"a,b,kind\n0,0,x\n")
    before = Path("model").read_bytes()
    Path("bad.csv").write_text(text)
    assert message in jaxcl("learn model bad.csv --label kind", fails=True).err
    assert Path("model").read_bytes() == before


def test_an_index_column_must_be_ignored_on_purpose(jaxcl):
    table = b",a,b,kind\n0,1,2,x\n"
    assert "--ignore '#1'" in jaxcl("learn model - --label kind", table, fails=True).err
    jaxcl("learn model - --label kind --ignore #1", table)
    assert load("model").feature_names_in_.tolist() == ["a", "b"]


def test_a_label_column_of_distinct_floats_is_refused_with_the_size(jaxcl):
    table = "a,kind\n" + "".join(
        f"1,{value}\n" for value in np.random.default_rng(0).random(50_000)
    )
    command = "learn model - --label kind --categorical kind"
    assert "would need" in jaxcl(command, table.encode(), fails=True).err


def with_labels(labels):
    return ("a;price\n" + "".join(f"{at % 7};{x}\n" for at, x in enumerate(labels))).encode()


@pytest.mark.parametrize("online", ["", "--online"])
@pytest.mark.parametrize("rows", [8, 300])
@pytest.mark.parametrize(
    "spelling", ["{}.25", "{},25", "${}", "{}.50 €", "EUR 1,{:03}.10", "1.{}1e-05"]
)
def test_prices_are_refused_as_classes(jaxcl, spelling, rows, online):
    table = with_labels(map(spelling.format, range(rows)))
    assert "--quantiles" in jaxcl(f"learn model - --label price {online}", table, fails=True).err
    assert not Path("model").exists()


def test_prices_are_counted_across_chunks(jaxcl, monkeypatch):
    monkeypatch.setattr(_table, "MOST_ROWS", 12)
    table = with_labels(f"{at // 4}.5" for at in range(100))
    assert "--quantiles" in jaxcl("learn model - --label price", table, fails=True).err


def test_numbers_that_may_be_classes_are_learned(jaxcl):
    ratings, codes = [at % 10 / 2 for at in range(40)], [f"250.{at}" for at in range(1, 31)]
    assert "warning" not in jaxcl("learn ratings - --label price", with_labels(ratings)).err
    assert "--quantiles" in jaxcl("learn ids - --label price", with_labels(range(30))).err
    jaxcl("learn codes - --label price --categorical price", with_labels(codes))
    jaxcl("learn codes - --label price", with_labels(["251.1"]))
    assert [len(load(name).classes_) for name in ("ratings", "ids", "codes")] == [10, 30, 31]


@pytest.mark.parametrize("rows", [28, 30])
@pytest.mark.parametrize("last", ["Total,{},", ",{},Total", ",{},30"])
def test_a_row_of_totals_is_named_whatever_its_chunk(jaxcl, monkeypatch, rows, last):
    monkeypatch.setattr(_table, "MOST_ROWS", 7)
    table = "id,a,kind\n" + "p,2.5,0\nq,NA,1\n" * (rows // 2) + last.format(1.25 * rows)
    error = jaxcl("learn model - --label kind --ignore id", table.encode(), fails=True).err
    assert f"standard input, row {rows + 2}" in error


def test_na_is_a_category_a_label_and_a_task(jaxcl):
    table = b"land,kind,place\nNA,NA,NA\nZA,b,NA\n,c,NA\n"
    assert "'land' (2)" in jaxcl("learn model - --label kind --task place", table).err
    assert jaxcl("predict model - --task place", table).out.split()[1:] == ["NA", "b", "c"]
