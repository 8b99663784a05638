"""A program or a command line that was written for any release must keep working.

Each `data/interface-*.json` records one release's public names and commands, and must never be
rewritten. The interface may grow, so these tests ask for compatibility and not for equality.
"""

import dataclasses
import inspect
import json
import pkgutil
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
import typer

from jaxcl import ist
from jaxcl.cli._app import app

RECORDS = sorted((Path(__file__).parent / "data").glob("interface-*.json"))
# Defaults that have changed on purpose, as CHANGELOG.md tells users: (command, option): default.
CHANGED_DEFAULTS = {("predict", "--spreadsheet"): "True"}
CHANGED_PARAMETERS = {"jaxcl.ensemble:Settings": ["signed_prior_shares"]}  # likewise
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD", "VAR_POSITIONAL")
VARIADIC = ("VAR_POSITIONAL", "VAR_KEYWORD")


def for_each_released(section):
    """Run a test on each `name` in this section of each record, and what was `released` as it."""
    cases = [
        pytest.param(name, released, id=f"{path.stem.removeprefix('interface-')}-{name}")
        for path in RECORDS
        for name, released in json.loads(path.read_text())[section].items()
    ]
    return pytest.mark.parametrize(("name", "released"), cases)


def parameters_of(function):
    """Each parameter's kind and, if it has one, its default as text."""
    described = {}
    for name, parameter in inspect.signature(function).parameters.items():
        kind = parameter.kind.name
        default = (
            {} if parameter.default is parameter.empty else {"default": repr(parameter.default)}
        )
        # No caller can use the name of `*args` or `**kwargs`.
        described[kind if kind in VARIADIC else name] = {"kind": kind} | default
    return described


def broken_parameters(released, now):
    """The parameters by which some released call would fail, or mean something else."""

    def kept(name, old):
        new = now.get(name)
        if new is None or ("default" in old and new.get("default") != old["default"]):
            return False
        if old["kind"] in POSITIONAL and list(now).index(name) != list(released).index(name):
            return False
        return new["kind"] in (old["kind"], "POSITIONAL_OR_KEYWORD")

    broken = [name for name, old in released.items() if not kept(name, old)]
    added = [name for name in now if name not in released and name not in VARIADIC]
    return broken + [name for name in added if "default" not in now[name]]


def inputs_of(command):
    """A command's arguments in their order, and its options under each of their spellings."""
    arguments, options = [], {}
    for parameter in command.params:
        described = {
            "required": parameter.required,
            "default": None if parameter.default is None else str(parameter.default),
            "repeats": parameter.multiple or parameter.nargs == -1,
        }
        if parameter.param_type_name == "argument":
            arguments.append(described)
        else:
            options |= dict.fromkeys(parameter.opts, described | {"flag": parameter.is_flag})
    return {"arguments": arguments, "options": options}


@for_each_released("signatures")
def test_released_calls_still_fit(name, released):
    now = parameters_of(pkgutil.resolve_name(name))
    assert broken_parameters(released, now) == CHANGED_PARAMETERS.get(name, [])


@for_each_released("attributes")
def test_released_classes_keep_their_attributes(name, released):
    owner = pkgutil.resolve_name(name)
    fields = dataclasses.fields(owner) if dataclasses.is_dataclass(owner) else ()
    for attribute in released:
        assert hasattr(owner, attribute) or attribute in [field.name for field in fields]


def test_a_step_still_tells_its_score_and_pivots():
    _, info = jax.eval_shape(lambda: ist.step(ist.init(2, window=2), jnp.ones(2)))
    assert (info.score.shape, info.pivots.shape) == ((), ())


@for_each_released("statuses")
def test_released_statuses_keep_their_numbers(name, released):
    now = {flag.name: flag.value for flag in pkgutil.resolve_name(name)}
    assert released.items() <= now.items()


@for_each_released("commands")
def test_released_command_lines_still_fit(name, released):
    def by_position_or_spelling(inputs):
        return dict(enumerate(inputs["arguments"])) | inputs["options"]

    released = by_position_or_spelling(released)
    now = by_position_or_spelling(inputs_of(typer.main.get_command(app).commands[name]))
    for key, old in released.items():
        assert key in now
        # What was required may become optional, and what was given once may come to repeat.
        assert now[key]["required"] <= old["required"], key
        assert now[key]["repeats"] >= old["repeats"], key
        assert now[key].get("flag") == old.get("flag"), key
        default = CHANGED_DEFAULTS.get((name, key), old["default"])
        assert old["required"] or now[key]["default"] == default, key
    assert [key for key in now if key not in released and now[key]["required"]] == []


@pytest.mark.parametrize(
    ("changed", "broken"),
    [
        (lambda a, b=1, d=0, *, c=2, e=0: None, []),
        (lambda a=0, b=1, c=2, **more: None, []),
        (lambda a, *, c=2: None, ["b"]),
        (lambda a, b=1.0, *, c=2: None, ["b"]),
        (lambda a, b, *, c=2: None, ["b"]),
        (lambda a, d=0, b=1, *, c=2: None, ["b"]),
        (lambda a, *, b=1, c=2: None, ["b"]),
        (lambda a, /, b=1, *, c=2: None, ["a"]),
        (lambda a, b=1, *, c=2, d: None, ["d"]),
    ],
)
def test_the_comparison_tells_growth_from_breakage(changed, broken):
    released = parameters_of(lambda a, b=1, *, c=2: None)
    assert broken_parameters(released, parameters_of(changed)) == broken
