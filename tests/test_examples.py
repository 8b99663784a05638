"""Each example runs, and shows what it says it does."""

import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"
CLAIMS = {
    "new_classes": lambda v: (
        v["accuracy"] > 0.95 and v["model"].tasks_ == ["0 and 1", "2 and 3", "4 and 5", "6 and 7"]
    ),
    "weight_sweep": lambda v: (
        v["errors"].shape == (3, 4, 2, 2, 2)
        and (v["mean"][0, ..., 0] > v["mean"][-1, ..., 0]).all()
    ),
    "hyper_weighting": lambda v: v["tuned"].errors.max() < v["equal"].max() - 0.01,
    "many_users": lambda v: v["errors"]["IST"] < v["errors"]["equal weights"] / 2,
    "calibration": lambda v: v["losses"][-1] < v["losses"][0] / 2,
    "learned_settings": lambda v: v["after"] < 0.95 * v["before"],
    "new_person": lambda v: v["after"] > v["before"] + 0.05,
    "both_halves": lambda v: v["personal"] > v["shared"] + 0.05,
    "end_to_end": lambda v: v["after"] > max(v["before"] + 0.2, 0.9),
    "mislabelled_tasks": lambda v: v["suspects"] == v["BAD"] and v["after"] < v["before"] / 1.5,
    "cluster": lambda v: v["results"].errors.mean() < 0.25,
}


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.stem)
def test_example(path, monkeypatch):
    monkeypatch.setattr("sys.argv", [str(path)])
    assert CLAIMS[path.stem](runpy.run_path(str(path), run_name="__main__"))
