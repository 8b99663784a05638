"""Every format gives the CSV's answers, and every damaged or doubtful file a message."""

import bz2
import gzip
import importlib
import io
import json
import lzma
import re
import zipfile
from datetime import datetime
from decimal import Decimal
from pathlib import Path
from uuid import UUID

import numpy as np
import openpyxl
import pandas as pd
import pyarrow
import pyarrow.parquet
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxcl import ContinualClassifier, PersonalizedEnsemble, load, save
from jaxcl.tables import readers as tables
from jaxcl.tables.readers import _table, _text
from tests.estimators.samples import ballots, blobs

X, Y, _ = blobs(90)
FRAME = pd.DataFrame(X, columns=[f"x{n}" for n in range(6)]).assign(
    kind=np.array(["007", "1", "é"])[Y]
)
CSV = FRAME.to_csv(index=False).encode()
LISTS = pd.DataFrame({"x": X.tolist(), "kind": FRAME["kind"]})


def zipped(**members):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return file.getvalue()


def workbook(**sheets):
    book = openpyxl.Workbook(write_only=True)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(list(row))
    book.save(file := io.BytesIO())
    return file.getvalue()


def json_lines(frame):
    return "\n".join(map(json.dumps, frame.to_dict("records"))).encode()


FORMATS = {
    "gzip": gzip.compress(CSV),
    "bzip2": bz2.compress(CSV),
    "xz": lzma.compress(CSV),
    "zstd": importlib.import_module(tables.ZSTD).compress(CSV),
    "zip": zipped(**{"a.csv": CSV, "__MACOSX/._a.csv": b"\0"}),
    "header again": CSV[:-1].replace(b"\n", b"\n\xef\xbb\xbf" + CSV.split()[0] + b"\n", 5) + b"\n",
    "a title of JSON": b'{"exported": "2024"}\n' + CSV,
    "JSON Lines": json_lines(FRAME.replace({"kind": {"1": 1}})),
    "JSON Lines with lists, gzipped": gzip.compress(json_lines(LISTS)),
    "Parquet with an index": FRAME.set_axis(np.arange(90) ** 2).to_parquet(),
    "Parquet with a named index": FRAME.rename_axis("id").to_parquet(index=True),
    "Parquet with lists": LISTS.to_parquet(),
    "xlsx": workbook(
        notes=[["column", "meaning"], ["kind", "the label"]],
        data=[["Week 3"], [], FRAME.columns, *FRAME.replace({"kind": {"1": 1}}).to_numpy()],
    ),
}


@pytest.mark.parametrize("name", FORMATS)
def test_a_format_gives_the_csvs_model(jaxcl, monkeypatch, name):
    monkeypatch.setattr(_table, "MOST_ROWS", 40)
    jaxcl("learn clean - --label kind", CSV)
    jaxcl("learn other - --label kind", FORMATS[name])
    clean, other = load("clean"), load("other")
    assert other.classes_.tolist() == ["007", "1", "é"]
    assert_array_equal(other.feature_names_in_, clean.feature_names_in_)
    assert_allclose(other.predict_proba(X), clean.predict_proba(X), atol=1e-5)
    assert jaxcl("predict clean -", FORMATS[name]).out == jaxcl("predict clean -", CSV).out


PARQUET = FRAME.to_parquet()
REFUSED = {
    "cannot be read as a compressed file": gzip.compress(CSV)[:-30],
    "cannot be read as Parquet": PARQUET[:60] + bytes(900) + PARQUET[960:],
    "as Parquet: .*magic": PARQUET[:-9],
    "cannot be read as xlsx": zipped(**{"xl/workbook.xml": "<", "other": ""}),
    "several tables": zipped(a=CSV, b=CSV),
    "is ARFF": b"% weather\n\n@RELATION weather\n@attribute a real\n@data\n1\n",
    "not one object on each line": FRAME.to_json(orient="records").encode(),
    "row 2: it is no JSON object": b'{"a": 1, "kind": 0}\n{"a": 2,\n',
    "row 2, column 'kind': the value is missing": b'{"a": 1, "kind": 0}\n{"a": 1}\n',
    "row 1, column 'kind': it holds a list": LISTS.assign(kind=X.tolist()).to_parquet(),
    "row 3, column 'x': it is not a list of 2": pd.DataFrame(
        {"x": [[1, 2], [3, 4], [5]], "kind": 0}
    ).to_parquet(),
    ", row 2: it has 3 cells": workbook(s=[["a", "kind"], [1, 0, 5]]),
    "row 3, column 'a': 'x' is not a number": workbook(s=[["a", "kind"], [1, 0], ["x", 1]]),
    "row 2, column 'kind': the value is missing.": workbook(s=[["a", "kind"], [1, "#N/A"]]),
    "row 2, column 'kind': #REF! is an error": workbook(s=[["a", "kind"], [1, "#REF!"]]),
    "row 3, column 'a': it is a formula with no saved": workbook(
        s=[["a", "kind"], [1, 0], ["=A2+1", 1]]
    ),
    "column 'a': it holds dates": pd.DataFrame(
        {"a": [pd.Period("2024Q1")], "kind": 0}
    ).to_parquet(),
    "row 2, .* units or a second header": b"a,b,kind\ncm,kg,\n1,2,x\n",
    "'#1'.*column 'day'.*column 'note'.*--ignore '#1' --ignore 'day' --ignore 'note'": (
        b",a,day,note,kind\n0,1,2024-01-02,it was fine all day and then it rained,x\n"
    ),
    "'1.250' is in doubt": b"a;kind\n600;x\n900;x\n1.250;y\n",
    "row 1, column 'e0': .* too large": b'{"e": [1' + b"0" * 400 + b'], "kind": 0}',
    "--encoding, such as cp1251": "a,kind\n1,кошка\n2,да\n".encode("cp1251"),
    "it holds 'ñîáàêà'": ("a,kind\n" + "1,b\n" * 40_000 + "2,собака\n").encode("cp1251"),
    "Give its --encoding": "a,kind\n1,猫\n2,犬\n3,ネコ\n".encode("shift_jis"),
    "'#1'.*'a': it has more than the limit of 1,000 categories.* --ignore 'a'": (
        ",a,kind\n" + "".join(f"0,c{row // 2},x\n" for row in range(2002))
    ).encode(),
    "is no known table.* --encoding": "a,kind\n1,あ。\n".encode("shift_jis"),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_refusal_names_the_file_and_the_cause(jaxcl, message):
    Path("table").write_bytes(REFUSED[message])
    error = jaxcl("learn model table --label kind", fails=True).err
    assert re.match(f"error: table.*{message}", error), error
    assert not Path("model").exists()


def test_doubts_are_settled_by_other_cells_or_by_options(jaxcl):
    for table, options, greatest in [
        (b"a;kind\n600;x\n1.250;y\n", "--decimal ,", 1250),
        (b"a;kind\n0,5;x\n1.250;y\n", "", 1250),
        (b"a;kind\n0.5;x\n1.250;y\n", "", 1.25),
        (b"a\tkind\n1\tx\n1.250\ty\n", "", 1.25),
        (b"a;kind\n1.125;x\n1.250;y\n", "", 1.25),
    ]:
        Path("model").unlink(missing_ok=True)
        jaxcl(f"learn model - --label kind {options}", table)
        assert load("model").state_.store.limits[0].max() == greatest
    jaxcl("learn other - --label kind --encoding cp1251", "a,kind\n1,кошка\n".encode("cp1251"))
    assert load("other").classes_.tolist() == ["кошка"]
    jaxcl("learn western - --label kind", "ƒ0,kind\n1,€€€€€\n2,þú\n3,«É»\n".encode("cp1252"))
    assert load("western").classes_.tolist() == ["«É»", "þú", "€€€€€"]
    assert "koèka" in jaxcl("learn third - --label kind", "a,kind\n1,kočka\n".encode("cp1250")).err


def test_a_workbooks_text_takes_its_decimal_mark_from_any_column(jaxcl):
    rows = [["a", "b", "kind"], ["0,5", "1.250", "x"], ["0,5", "900", "y"]]
    jaxcl("learn model - --label kind", workbook(sheet=rows))
    assert jaxcl("predict model -", b"a,b\n0.5,1250\n0.5,2\n").out.split()[1:] == ["x", "y"]


def test_long_cells_cut_characters_and_repeated_names(jaxcl, monkeypatch):
    jaxcl("learn model - --label y --ignore t", b"a,a,a.1,t,y\n1,2,3," + b"z" * 140_000 + b",p\n")
    assert load("model").feature_names_in_.tolist() == ["a", "a.2", "a.1"]
    table = ("a,y\n" + "1,😊\n2,🙂\n" * 9).encode("utf-16")
    for size in range(60, 74, 2):
        monkeypatch.setattr(_text, "SAMPLE_BYTES", size)
        jaxcl(f"learn m{size} - --label y", table)
        assert load(f"m{size}").classes_.tolist() == ["😊", "🙂"]


def test_a_missing_header_costs_no_row_in_silence(jaxcl):
    votes, y, _ = ballots()
    save(ContinualClassifier().fit(X, Y), "model")
    save(
        PersonalizedEnsemble().partial_fit(
            np.array(["no", "yes"])[votes], np.where(y, "yes", "no")
        ),
        "users",
    )
    for model, table in {
        "model": pd.DataFrame(X),
        "users": pd.DataFrame(np.where(votes, "yes", "no")),
    }.items():
        bare, headed = (table.to_csv(index=False, header=each).encode() for each in (False, True))
        assert "no header" in jaxcl(f"predict {model} -", bare, fails=True).err
        assert len(jaxcl(f"predict {model} -", headed).out.split()) == 1 + len(table)


@pytest.mark.parametrize("first", [0, 1])
def test_booleans_are_the_same_classes_in_any_format(jaxcl, first):
    both = [pd.DataFrame({"a": [0, 9], "y": [False, True]}).to_parquet(), b"a,y\n1,false\n8,true\n"]
    for table in (both[first], both[1 - first]):
        jaxcl("learn model - --label y", table)
    assert load("model").counts_.tolist() == [[2, 2]]


def test_experts_votes_written_as_floats_beside_gaps(jaxcl):
    votes, y, user = ballots()
    table = pd.DataFrame(votes, columns=list("abcde")).mask(np.eye(120, 5, dtype=bool))
    jaxcl(
        "adapt users - --label y --user u", table.assign(y=y, u=user).to_csv(index=False).encode()
    )
    expected = PersonalizedEnsemble().partial_fit(table, y, user=user)
    assert load("users").classes_.tolist() == ["0", "1"]
    assert_array_equal(load("users").weights("1"), expected.weights(1))


def test_a_longer_list_than_was_learned_is_refused(jaxcl):
    jaxcl("learn model - --label kind", LISTS.assign(x=X[:, :3].tolist()).to_parquet())
    assert "lists of 6 numbers" in jaxcl("predict model -", LISTS.to_parquet(), fails=True).err


def test_a_hidden_sheet_is_passed_over_and_a_date_is_as_shown(jaxcl):
    book = openpyxl.Workbook()
    for sheet, label in ((book.create_sheet(), datetime(2020, 1, 2)), (book.active, "stale")):
        sheet.append(["a", "kind"])
        sheet.append([1, label])
    book.active, sheet.sheet_state = 1, "hidden"
    book.save("table")
    jaxcl("learn model table --label kind")
    assert load("model").classes_.tolist() == ["2020-01-02"]


def text_of(data, tmp_path, ignore=()):
    """Each used column of a table, as the commands see it."""
    (tmp_path / "t").write_bytes(data)
    with tables.read(tables.Source(str(tmp_path / "t"), ignore), ["kind"]) as table:
        [chunk] = table.chunks()
        used = set(range(len(table.columns))) - table.ignored - set(table.places)
        return {table.columns[at]: chunk.text(at).tolist() for at in used}


def test_a_workbooks_cells_are_as_shown(tmp_path):
    book = openpyxl.Workbook()
    for row in [
        ["Week 3"],
        ["a", "b", "kind", "unused"],
        [1, None, "one_x000D_\ntwo_x000D_", "=1+1"],
        [2, "#N/A", None, "#DIV/0!"],
        [3, 4, "z"],
    ]:
        book.active.append(row)
    for cells in ("A1:D1", "A3:B3", "C3:C4"):
        book.active.merge_cells(cells)
    book.save(file := io.BytesIO())
    expected = {"a": ["1", "2", "3"], "b": ["1", None, "4"], "kind": [*["one\r\ntwo"] * 2, "z"]}
    assert text_of(file.getvalue(), tmp_path, ("unused",)) == expected


@pytest.mark.parametrize("second", ["0", "2"])
def test_formulas_that_were_all_saved_as_zero_are_refused(tmp_path, second):
    book = zipfile.ZipFile(io.BytesIO(workbook(s=[["a", "kind"], ["=0", 0], ["=2", 1]])))
    members = {name: book.read(name).decode() for name in book.namelist()}
    for formula, value in [("0", "0"), ("2", second)]:
        sheet = members["xl/worksheets/sheet1.xml"]
        saved = re.sub(f"(<f>{formula}</f>)<v ?/?>(</v>)?", rf"\1<v>{value}</v>", sheet)
        members["xl/worksheets/sheet1.xml"] = saved
    if second == "2":
        assert text_of(zipped(**members), tmp_path)["a"] == ["0", "2"]
    else:
        with pytest.raises(ValueError, match="row 2, column 'a': it is a formula with no saved"):
            text_of(zipped(**members), tmp_path)


def test_a_null_changes_no_other_cell_of_parquet(tmp_path):
    values = {
        "when": datetime(2024, 1, 2, 3),
        "long": 2**62 + 1,
        "price": Decimal("1.50"),
        "user": UUID(int=7) if hasattr(pyarrow, "uuid") else str(UUID(int=7)),  # since pyarrow 18
        "binary": b"ann",
        "e": [1.5, 2.5],
    }
    found = []
    for first in ([], [None]):
        table = pyarrow.table({name: [*first, value] for name, value in values.items()})
        pyarrow.parquet.write_table(table, file := io.BytesIO())
        found.append(text_of(file.getvalue(), tmp_path))
    assert found[1] == {name: [None, *cells] for name, cells in found[0].items()}
    assert [found[0][name][0] for name in ("long", "price", "binary", "e1")] == [
        2**62 + 1,
        "1.50",
        "ann",
        2.5,
    ]
    assert found[0]["user"] == [str(UUID(int=7))]
    lines = b'{"e": null, "kind": 0}\n{"e": [], "kind": 0}\n{"e": [1], "kind": 0}'
    assert text_of(lines, tmp_path)["e0"] == [None, None, 1]


def test_a_frames_categorical_type_holds_in_parquet(jaxcl):
    frame = pd.DataFrame({"a": [1, 2, None], "b": list("123"), "kind": [Decimal(7)] * 3})
    said = jaxcl(
        "learn model - --label kind", frame.astype({"a": "category", "b": "category"}).to_parquet()
    ).err
    assert "categories: 'a' (2), 'b' (3)" in said
    assert load("model").classes_.tolist() == ["7"]
