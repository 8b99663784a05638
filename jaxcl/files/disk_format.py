"""The file itself: a JSON description and tensors in one safetensors file, with a checksum."""

import contextlib
import errno
import hashlib
import itertools
import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import safetensors
import safetensors.numpy

from jaxcl._core.checks import require
from jaxcl._core.containers import container
from jaxcl._host.disk import replacing

VERSION = 4
# A safetensors file begins with its header's length in 8 bytes, the last four of which are zero,
# and then the header, which is a JSON object.
SIGNATURE = b'\0\0\0\0{"'
ALTERED = "has been altered or damaged since it was saved. Restore a backup."


@container
class Contents:
    """What a file holds. docs/file-format.md describes each version."""

    description: Any
    tensors: dict[str, np.ndarray]
    version: int = VERSION
    checksum: str = ""  # of the file that they were read from

    def __post_init__(self) -> None:
        # An empty tensor takes no room in a file, but each of its rows would become an object.
        tensors = self.tensors.values()
        rows = sum(math.prod(itertools.takewhile(bool, tensor.shape)) for tensor in tensors)
        require(rows < 2**20 + 2 * sum(x.nbytes for x in tensors), "it has too many empty rows")


def write(path: Path, contents: Contents) -> str:
    """Replace a file, whole or not at all, and return the new file's checksum."""
    # The description grows with the ids, and safetensors limits its header, so it is a tensor too.
    text, version = json.dumps(contents.description).encode(), str(contents.version)
    tensors = {name: np.asarray(tensor, order="C") for name, tensor in contents.tensors.items()}
    tensors["description"] = np.frombuffer(text, np.uint8)
    metadata = {"format": "jaxcl", "version": version, "sha256": _checksum(version, tensors)}
    try:
        with replacing(path) as temporary:
            safetensors.numpy.save_file(tensors, temporary, metadata)
            _sort_header(temporary)
    except (OSError, safetensors.SafetensorError) as error:
        cause = getattr(error, "strerror", None) or error
        number = getattr(error, "errno", None) or errno.EIO
        raise OSError(number, f"{path} was not written: {cause}") from None
    return metadata["sha256"]


def read(path: Path) -> Contents:
    """Read a file of any version, or raise a `ValueError` that says what is wrong with it."""
    path.open("rb").close()  # Python's own messages are clearer if it is missing or forbidden.
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != "jaxcl":
                raise ValueError(f"{path} is not a jaxcl model")
            version = metadata.get("version", "")
            if version.isdecimal() and int(version) > VERSION:
                raise ValueError(
                    f"{path} has format {version}, newer than this jaxcl's {VERSION}. "
                    "Upgrade jaxcl."
                )
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (safetensors.SafetensorError, TypeError):
        raise ValueError(f"{path} {_why_unreadable(path)}") from None
    # Format 1 kept its description in the header, and format 2 left the version out of its sum.
    in_header = metadata.get("model", "")
    summed = {"1": in_header, "2": ""}.get(version, version)
    is_whole = version.isdecimal() and (in_header if version == "1" else "description" in tensors)
    if not is_whole or metadata.get("sha256") != _checksum(summed, tensors):
        raise ValueError(f"{path} {ALTERED}")
    with as_damage(path):
        text = in_header if version == "1" else tensors.pop("description").tobytes()
        return Contents(json.loads(text), tensors, int(version), metadata["sha256"])


@contextlib.contextmanager
def as_damage(path: Path, verdict: str = "is damaged ({}). Restore a backup.") -> Iterator[None]:
    """Turn whatever goes wrong with a file's contents into a `ValueError` that names the file."""
    malformed = ValueError, TypeError, LookupError, AttributeError, ArithmeticError
    try:
        yield
    except (*malformed, RecursionError, ImportError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"{path} {verdict.format(cause)}") from None


def is_model(path: Path) -> bool:
    """Tell whether a file begins as a saved model does, even if the rest is damaged."""
    with path.open("rb") as file:
        return file.read(10)[4:] == SIGNATURE


def saved_checksum(path: Path) -> str | None:
    """Return the checksum that a file's header gives, or None if that cannot be read."""
    try:
        with safetensors.safe_open(path, "numpy") as file:
            return (file.metadata() or {}).get("sha256")
    except safetensors.SafetensorError:
        return None


def _checksum(text: str, tensors: Mapping[str, np.ndarray]) -> str:
    digest = hashlib.sha256(text.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype.name} {list(tensor.shape)}".encode())
        digest.update(tensor.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def _sort_header(path: Path) -> None:
    """Make equal models give equal files: safetensors writes its metadata in a random order."""
    with path.open("r+b") as file:
        header = json.loads(file.read(_header_length(file)))
        file.seek(8)
        file.write(json.dumps(header, sort_keys=True, separators=(",", ":")).encode())


def _header_length(file: BinaryIO) -> int:
    return int.from_bytes(file.read(8), "little")


def _why_unreadable(path: Path) -> str:
    """Say why the safetensors library refused a file."""
    size = path.stat().st_size
    if size >= 10 and not is_model(path):
        return "is not a jaxcl model"
    with path.open("rb") as file, contextlib.suppress(ValueError, LookupError, TypeError):
        length = _header_length(file)
        header = json.loads(file.read(length)) if 8 + length <= size else {}
        ends = [header[name]["data_offsets"][1] for name in header if name != "__metadata__"]
        if size < 8 + length + max(ends, default=0):
            return "is cut short. Copy it again, or restore a backup."
    return ALTERED
