"""Keep two writers of one model file from undoing each other's work.

A writer holds the file's lock while it updates the file. An estimator that was read from a file
remembers the file's checksum, so it can tell whether anyone else has written since.

For all other models the process remembers. A container cannot know where it came from, and a
program may well save each of its own models in turn under one name, such as the best so far.
"""

import contextlib
import errno
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxcl._host.terminal import say
from jaxcl.estimators import kind_of
from jaxcl.files import disk_format

ASK_THE_PROCESS = "saved, but never read"  # An estimator has this in place of a checksum.
_known_to_process: dict[Path, str] = {}


def remember(model: Any, path: Path, checksum: str, *, was_read: bool = True) -> None:
    """Note which contents a file had when this model was read from it, or saved to it."""
    path = path.resolve()
    if not was_read or not kind_of(model):
        _known_to_process[path], checksum = checksum, ASK_THE_PROCESS
    if kind_of(model):  # A copy of the model shares the old dict, so that one is not edited.
        model._files = {**model._files, path: checksum}


def write(model: Any, path: Path, contents: disk_format.Contents, overwrite: bool) -> None:
    """Write a model's file, unless that would undo another's update or destroy another file."""
    own = model._files.get(path.resolve()) if kind_of(model) else ASK_THE_PROCESS
    expected = _known_to_process.get(path.resolve()) if own == ASK_THE_PROCESS else own
    with contextlib.ExitStack() as stack:
        if path.is_file() and path.stat().st_size and not overwrite:
            with contextlib.suppress(OSError):  # Without the lock, there is still the checksum.
                stack.enter_context(locked(path))
            _check_nothing_is_lost(path, expected)
        checksum = disk_format.write(path, contents)
        remember(model, path, checksum, was_read=own not in (None, ASK_THE_PROCESS))


def _check_nothing_is_lost(path: Path, expected: str | None) -> None:
    if not disk_format.is_model(path):
        advice = "Choose another name, or save with overwrite=True"
        raise ValueError(f"{path} is not a jaxcl model, and would be lost. {advice}.")
    if expected and expected != disk_format.saved_checksum(path):
        raise ValueError(
            f"{path} has changed since this model was read from it or saved to it, and that "
            "change would be lost. Load it and repeat your update, or replace it anyway with "
            "jaxcl.save(model, path, overwrite=True)."
        )


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Make other writers wait before they update this model. Readers need no lock."""
    import filelock  # `jaxcl predict` starts without it.

    path = path.resolve()
    if not path.parent.is_dir():
        raise ValueError(f"the folder {path.parent} does not exist")
    # Whoever may replace the model must be able to open its lock. A thread may take it twice. And
    # it must never be a soft lock, which a killed process would leave held for ever.
    name = path.with_name(f".{path.name}.lock")
    lock = filelock.FileLock(name, mode=0o666, is_singleton=True, fallback_to_soft=False)
    try:
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            say(f"Waiting for another process to finish with {path.name}.")
            lock.acquire()
    except OSError as error:
        if error.errno != errno.ENOSYS:  # A file system without locks has the checksums alone.
            raise OSError(error.errno, _why_not_locked(path, name, error)) from None
    try:
        yield
    finally:
        if lock.lock_counter <= 1:
            with contextlib.suppress(OSError):  # filelock then has those who wait make a new one.
                name.unlink()
        lock.release()


def _why_not_locked(path: Path, name: Path, error: OSError) -> str:
    if not isinstance(error, PermissionError):
        return f"{path} cannot be locked ({error.strerror}). Keep it on a disk whose locks work."
    if name.exists():
        return f"{name} belongs to another user. If no command is using the model, delete it."
    return f"the folder {path.parent} may not be written to"
