"""Text tables give the cells and the line numbers that the `csv` module gives."""

import csv
import io

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from jaxcl import load
from jaxcl.tables.readers import Source, TableError, _table, _text, read

AWKWARD = ["007", "1.0", "NA", "a,b", 'say "hi"', "two\nlines", "x\ry", "é;|\t.", "", "true"]


@pytest.fixture(autouse=True)
def _small_pieces(monkeypatch):
    monkeypatch.setattr(_table, "MOST_ROWS", 7)
    monkeypatch.setattr(_text, "BLOCK_CHARACTERS", 40)


def chunks_of(text, tmp_path):
    (tmp_path / "t").write_bytes(text.encode())
    with read(Source(str(tmp_path / "t")), ["kind"]) as table:
        return list(table.chunks())


@pytest.mark.parametrize("separator", ",;\t")
@pytest.mark.parametrize("endings", [["\n"], ["\r\n"], ["\r"], ["\n", "\r\n", "\r", "\n\n"]])
def test_any_cell_comes_back_as_typed_with_its_line(separator, endings, tmp_path):
    random = np.random.default_rng(0)
    rows = [[random.choice(AWKWARD), f"{row / 8}", random.choice(AWKWARD)] for row in range(200)]
    text = ""
    for row in [["name", "size", "kind"], *rows]:
        csv.writer(line := io.StringIO(), delimiter=separator).writerow(row)
        text += line.getvalue()[:-2] + random.choice(endings)
    oracle = csv.reader(io.StringIO(text, newline=""), delimiter=separator)
    lines = [oracle.line_num for cells in oracle if cells][1:]

    chunks = chunks_of(text.rstrip("\r\n"), tmp_path)
    assert [len(chunk) for chunk in chunks] == [7] * 28 + [4]  # Batch ids depend on these sizes.
    assert [line for chunk in chunks for line in chunk.rows] == lines
    assert_array_equal(np.concatenate([chunk.cells(1) for chunk in chunks]), np.arange(200) / 8)
    for column in range(3):
        found = [cell or "" for chunk in chunks for cell in chunk.text(column)]
        assert found == [row[column] for row in rows]


@pytest.mark.parametrize("row", [0, 6, 7, 29])
@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("1,x", "it has 2 cells"),
        ('1,"2,x"', "it has 2 cells"),
        ("1,2,x,4", "it has 4 cells"),
        ("1,2,x,4\n1,x", "it has 4 cells"),
        ('1,2,"x', "bad quoting"),
        ('1,2,"x"y', "bad quoting"),
        ('1,2,5" x,3"', "it has 4 cells"),
    ],
)
def test_a_row_of_another_width_is_named_wherever_it_stands(row, line, cause, tmp_path):
    lines = ["1,2,x"] * 30
    lines[row] = line
    with pytest.raises(TableError, match=f"row {row + 2}: {cause}"):
        chunks_of("a,b,kind\n" + "\n".join(lines) + "\n", tmp_path)


@pytest.mark.parametrize("again", ["X1,GRÖSSE,Kind", '"x1", größe ,"kind"', ",,", ' , "",'])
def test_a_repeated_header_or_an_empty_row_is_passed_over(again, tmp_path):
    rows = "1,2,x\n" * 20
    chunks = chunks_of(f"x1,größe,kind\n{rows}{again}\n{rows}", tmp_path)
    assert [cell for chunk in chunks for cell in chunk.text(2)] == ["x"] * 40


@pytest.mark.parametrize("codes", [("1234-56", "1234-57"), ("1234-05", "MAR-1001")])
def test_codes_are_not_taken_for_dates(jaxcl, codes):
    table = "code,kind\n{},x\n{},y\n".format(*codes).encode()
    assert "categories: 'code' (2)" in jaxcl("learn model - --label kind", table).err


def test_categories_stay_as_typed_in_a_chunk_that_has_only_digits(jaxcl):
    jaxcl("learn model - --label kind", b"code,kind\n" + b"A1,x\n" * 7 + b"007,y\n7,z\n" * 7)
    assert jaxcl("predict model -", b"code\n7\n007\n").out.split()[1:] == ["z", "y"]


def test_json_labels_are_spelled_as_written_in_any_order(jaxcl):
    jaxcl("learn model - --label kind", b'{"a": 0, "kind": 1.0}\n{"a": 9, "kind": 1}\n')
    assert load("model").classes_.tolist() == ["1", "1.0"]
