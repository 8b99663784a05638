"""Learning one row takes a short way through the package, and only goes down its layers."""

import sys
import tomllib
from pathlib import Path

import jaxcl
from jaxcl._core.hosting import one_blas_thread
from tests.conformance.configurations import EVERY_ROW, for_each_configuration

MOST_FILES = 14
PACKAGE = Path(jaxcl.__file__).parent
DECORATOR = one_blas_thread(print).__code__


def depths_of_layers():
    """Each package's depth in the layers that pyproject.toml gives import-linter. The top is 0."""
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())
    contracts = project["tool"]["importlinter"]["contracts"]
    layers = next(each["layers"] for each in contracts if each["type"] == "layers")
    return {name.strip(): at for at, layer in enumerate(layers) for name in layer.split("|")}


def file_of(frame):
    """The file that a frame runs, such as `stats/store.py`, or None if it is not jaxcl's."""
    path = Path(frame.f_code.co_filename)
    return path.relative_to(PACKAGE).as_posix() if path.is_relative_to(PACKAGE) else None


def calls_during(action):
    """Each (calling file, called file, function) in jaxcl, passing over other libraries between."""
    calls = []

    def note(frame, event, _):
        if event == "call" and (called := file_of(frame)):
            caller = frame.f_back
            # A decorator is not the caller of what it wraps.
            while caller and (not file_of(caller) or caller.f_code is DECORATOR):
                caller = caller.f_back
            calls.append((caller and file_of(caller), called, frame.f_code.co_qualname))

    before = sys.getprofile()
    sys.setprofile(note)
    try:
        action()
    finally:
        sys.setprofile(before)
    return list(dict.fromkeys(calls))


def calls_for_one_row(case):
    """The calls for a row that comes after others, so that nothing is new or must be compiled."""
    model, row = case.taught(), EVERY_ROW[:1]
    ids = {case.role: 0} if case.role else {}
    for _ in range(3):
        case.teach(model, row, **ids)
    return calls_during(lambda: case.teach(model, row, **ids))


@for_each_configuration(only_the_first=True)
def test_one_row_enters_few_files(case):
    files = list(dict.fromkeys(called for _, called, _ in calls_for_one_row(case)))
    assert 3 <= len(files) <= MOST_FILES, f"{len(files)} files: {' '.join(files)}"


@for_each_configuration(only_the_first=True)
def test_one_row_never_calls_up_a_layer(case):
    depths = depths_of_layers()

    def depth(file):
        return depths[file.split("/")[0].removesuffix(".py")]

    upward = [
        f"{caller} -> {called}:{function}"
        for caller, called, function in calls_for_one_row(case)
        if caller and depth(called) < depth(caller)
    ]
    assert not upward, "; ".join(upward)
