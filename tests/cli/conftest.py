import io
import sys
import warnings
from typing import NamedTuple

import pytest

from jaxcl.cli import main


class Result(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture
def jaxcl(tmp_path, monkeypatch, capsys):
    """Run a command in this process, in a new folder."""
    monkeypatch.chdir(tmp_path)

    def run(command, stdin=b"", *, fails=False):
        monkeypatch.setattr(sys, "argv", ["jaxcl", *command.split()])
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        with warnings.catch_warnings(), pytest.raises(SystemExit) as ended:
            main()
        result = Result(ended.value.code, *capsys.readouterr())
        assert bool(result.code) == fails, result.err
        if fails:
            assert (result.out, len(result.err.splitlines())) == ("", 1)
        return result

    return run
