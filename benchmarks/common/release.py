"""An earlier commit of jaxcl, imported beside this one, so that both are timed in one run."""

import atexit
import functools
import importlib
import io
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

COMMIT = "53b35d0"
PACKAGE = "released_jaxcl"


@functools.cache
def _unpack():
    command = ["git", "-C", Path(__file__).parents[2], "archive", COMMIT, "jaxcl"]
    archive = subprocess.run(command, capture_output=True, check=False)
    if archive.returncode:
        raise FileNotFoundError(f"this benchmark needs a git clone that has commit {COMMIT}")
    folder = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, folder)
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    for path in (folder / "jaxcl").rename(folder / PACKAGE).rglob("*.py"):
        path.write_text(re.sub(r"\bjaxcl\b", PACKAGE, path.read_text("utf-8")), "utf-8")
    sys.path.append(str(folder))


def module(name=""):
    """The release's package, or a module of it such as `".ist"`."""
    _unpack()
    return importlib.import_module(PACKAGE + name)
