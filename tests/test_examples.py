"""Each example runs, shows what it says it does, and uses only the public interface."""

import ast
import re
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

ROOT = Path(__file__).parents[1]
each_example = pytest.mark.parametrize(
    "path", sorted((ROOT / "examples").glob("*.py")), ids=lambda path: path.stem
)
# What must be true of each example's variables once it has run.
CLAIMS = {
    "new_classes": lambda ran: (
        ran.accuracy > 0.95 and ran.model.tasks_ == ["0 and 1", "2 and 3", "4 and 5", "6 and 7"]
    ),
    "weight_sweep": lambda ran: (
        ran.errors.shape == (3, 4, 2, 2, 2) and (ran.mean[0, ..., 0] > ran.mean[-1, ..., 0]).all()
    ),
    "hyper_weighting": lambda ran: ran.tuned.errors.max() < ran.equal.max() - 0.01,
    "many_users": lambda ran: ran.errors["IST"] < ran.errors["equal weights"] / 2,
    "calibration": lambda ran: ran.losses[-1] < ran.losses[0] / 2,
    "learned_settings": lambda ran: ran.after < 0.95 * ran.before,
    "new_person": lambda ran: ran.after > ran.before + 0.05,
    "both_halves": lambda ran: ran.personal > ran.shared + 0.05,
    "end_to_end": lambda ran: ran.after > max(ran.before + 0.2, 0.9),
    "mislabelled_tasks": lambda ran: (
        ran.suspects == ran.BAD and ran.after < ran.before / 1.5 and (ran.clean_weights == 1).all()
    ),
    "cvar_portfolio": lambda ran: ran.solved and ran.risks["rolling"] < 0.8 * ran.risks["equal"],
    "predict_then_optimise": lambda ran: ran.after > 1.05 * ran.before,
    "cluster": lambda ran: ran.results.errors.mean() < 0.25,
}


@each_example
def test_an_example_shows_what_it_claims(path, monkeypatch):
    monkeypatch.setattr("sys.argv", [str(path)])
    variables = runpy.run_path(str(path), run_name="__main__")
    assert CLAIMS[path.stem](SimpleNamespace(**variables))


def private_names_in(program):
    """The names that a program takes from jaxcl, and that docs/interface.md does not list."""
    listed = re.findall("`([^`]+)`", (ROOT / "docs" / "interface.md").read_text())
    public = {part for name in listed for part in name.split(".")}
    nodes = list(ast.walk(ast.parse(program)))
    imported, used = {"jaxcl"}, set()
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and node.module.startswith("jaxcl"):
            imported |= {alias.asname or alias.name for alias in node.names}
            used |= {*node.module.split("."), *(alias.name for alias in node.names)}
    for node in nodes:
        if isinstance(node, ast.Attribute):
            is_jaxcls = ast.unparse(node.value) in imported
            used |= {node.attr} if is_jaxcls or node.attr.startswith("_") else set()
    return used - public


@each_example
def test_an_example_uses_only_the_public_interface(path):
    assert private_names_in(path.read_text()) == set()


def test_private_names_are_found():
    program = "from jaxcl._core import loops; from jaxcl import ist; ist.pivot(ist.init(2)._rows)"
    assert private_names_in(program) == {"_core", "loops", "pivot", "_rows"}
