"""A model that learns today answers as it did in each release, to rounding.

Each `data/predictions-*.json` holds one release's answers, and must never be rewritten.
"""

import json
from pathlib import Path

import pytest

from tests.answers import assert_same_answers
from tests.releases.programs import PREDICTIONS

RECORDS = sorted((Path(__file__).parents[1] / "data").glob("predictions-*.json"))
CASES = [
    pytest.param(name, expected, id=f"{path.stem.removeprefix('predictions-')}-{name}")
    for path in RECORDS
    for name, expected in json.loads(path.read_text()).items()
]
# CHANGELOG.md says why these programs' numbers have moved. Their labels have not.
ONLY_LABELS = {"continual, wild row", "continual, kernel with its map fixed"}


@pytest.mark.filterwarnings("ignore:.*lies far outside")
@pytest.mark.parametrize(("name", "expected"), CASES)
def test_answers_are_those_of_the_release(name, expected):
    program, arguments = PREDICTIONS[name]
    if name in ONLY_LABELS:
        expected = {x: expected[x] for x in ("classes_", "counts_", "rule", "predict")}
    assert_same_answers(program(**arguments), expected)
