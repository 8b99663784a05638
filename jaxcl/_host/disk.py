"""Replace a file whole, or not at all."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

LONGEST_NAME = 50  # characters of a file's name that its temporary folder repeats


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a name to write to, then put that file in the path's place, whole or not at all.

    A link stays a link, and the file keeps its mode and, where that is allowed, its owner.
    """
    if path.exists() and not path.is_file() and not path.is_dir():  # a pipe or a device
        with tempfile.TemporaryDirectory() as folder:
            yield Path(folder, "new")
            path.write_bytes(Path(folder, "new").read_bytes())
        return
    path = path.resolve()
    # The new file gets a folder, since a writer may put temporary files of its own beside it.
    with tempfile.TemporaryDirectory(
        ".tmp", f".{path.name[:LONGEST_NAME]}.", path.parent
    ) as folder:
        new = Path(folder, "new")
        new.touch()
        original = (path if path.exists() else new).stat()
        yield new
        with new.open("r+b") as file:  # Windows syncs only a file that is open for writing.
            os.fsync(file.fileno())
        for owner in ((-1, original.st_gid), (original.st_uid, -1)) if hasattr(os, "chown") else ():
            with contextlib.suppress(OSError):  # Only root may give a file away.
                os.chown(new, *owner)
        new.chmod(original.st_mode)
        os.replace(new, path)
    with contextlib.suppress(OSError):  # Sync the new name too, if the system can.
        descriptor = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_whole(path: Path, contents: bytes) -> int:
    """Replace a file with these bytes, and return their number. An error names the path."""
    try:
        with replacing(path) as temporary:
            return temporary.write_bytes(contents)
    except OSError as error:
        raise OSError(error.errno, f"{path} was not written: {error.strerror}") from None
