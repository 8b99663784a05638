"""Files that are replaced whole or not at all."""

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
    # In a folder, since a writer may make temporary files of its own beside the one it is given.
    with tempfile.TemporaryDirectory(
        ".tmp", f".{path.name[:LONGEST_NAME]}.", path.parent
    ) as folder:
        new = Path(folder, "new")
        new.touch()
        like = (path if path.exists() else new).stat()
        yield new
        with new.open("r+b") as file:  # Windows syncs only a file that is open for writing.
            os.fsync(file.fileno())
        for owner in ((-1, like.st_gid), (like.st_uid, -1)) if hasattr(os, "chown") else ():
            with contextlib.suppress(OSError):  # Only root may give a file away.
                os.chown(new, *owner)
        new.chmod(like.st_mode)
        os.replace(new, path)
    with contextlib.suppress(OSError):  # The new name must reach the disk too, where it can.
        descriptor = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
