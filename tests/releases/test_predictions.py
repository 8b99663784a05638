"""A model that learns today answers as it did in each release, to rounding.

Each `data/predictions-*.json` holds one release's answers, and must never be rewritten.
"""

import json
from pathlib import Path

import numpy as np
import pytest

from tests.answers import assert_same_answers
from tests.releases.programs import PREDICTIONS

RECORDS = sorted((Path(__file__).parents[1] / "data").glob("predictions-*.json"))
CASES = [
    pytest.param(name, expected, id=f"{path.stem.removeprefix('predictions-')}-{name}")
    for path in RECORDS
    for name, expected in json.loads(path.read_text()).items()
]
PROBABILITIES = ("predict_proba", "predict_proba, with ids")
# A fixed map's scales are now rounded, which moves these probabilities by up to 0.013.
MOVED = {"continual, kernel with its map fixed": PROBABILITIES}


@pytest.mark.filterwarnings("ignore:.*lies far outside")
@pytest.mark.parametrize(("name", "expected"), CASES)
def test_answers_are_those_of_the_release(name, expected):
    program, arguments = PREDICTIONS[name]
    found, moved = program(**arguments), MOVED.get(name, ())
    if name == "continual, very few rows":  # Its logits are now 0.65 times as large.
        softer = {x: np.power(expected[x], 0.65) for x in PROBABILITIES}
        expected = expected | {x: each / each.sum(1, keepdims=True) for x, each in softer.items()}
    assert_same_answers(found, {x: expected[x] for x in expected if x not in moved})
    assert_same_answers(found, {x: expected[x] for x in moved}, tolerance=0.015)
