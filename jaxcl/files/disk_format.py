"""One safetensors file that holds a JSON description and tensors, as docs/file-format.md says."""

import contextlib
import errno
import hashlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors
import safetensors.numpy

from jaxcl._host.disk import replacing

VERSION = 4


class Contents(NamedTuple):
    """What a file holds."""

    description: dict[str, Any]
    tensors: dict[str, np.ndarray]
    version: int = VERSION


def _checksum(text: str, tensors: Mapping[str, np.ndarray]) -> str:
    digest = hashlib.sha256(text.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype.name} {list(tensor.shape)}".encode())
        digest.update(tensor.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    raise ValueError(f"an option or id of type {type(value).__name__} cannot be saved")


def as_read(contents: Contents) -> Contents:
    """Contents as they would be once written and read."""
    text = json.dumps(contents.description, default=_plain)
    return contents._replace(description=json.loads(text))


def write(path: Path, contents: Contents) -> None:
    """Whatever happens, the path then holds the old file or the new one, whole."""
    # The description grows with the ids, and safetensors caps its header, so it is a tensor too.
    text = json.dumps(contents.description).encode()
    tensors = {name: np.asarray(tensor, order="C") for name, tensor in contents.tensors.items()}
    tensors["description"] = np.frombuffer(text, np.uint8)
    metadata = {
        "format": "jaxcl",
        "version": str(contents.version),
        "sha256": _checksum(str(contents.version), tensors),
    }
    try:
        with replacing(path) as temporary:
            safetensors.numpy.save_file(tensors, temporary, metadata)
    except (OSError, safetensors.SafetensorError) as error:
        cause = getattr(error, "strerror", None) or error
        number = getattr(error, "errno", None) or errno.EIO
        raise OSError(number, f"{path} was not written: {cause}") from None


def read(path: Path) -> Contents:
    """A file of any version, once its checksum holds."""
    path.open("rb").close()  # For Python's own messages, if it is missing or may not be read.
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
        raise _unreadable(path) from None
    in_header = metadata.get("model", "")
    possible = (
        ["1"] if in_header else map(str, range(2, VERSION + 1)) if "description" in tensors else []
    )
    summed = in_header or version * (version != "2")
    if version not in possible or metadata.get("sha256") != _checksum(summed, tensors):
        raise _altered(path)
    text = in_header or tensors.pop("description").tobytes()
    with as_damage(path):
        return Contents(json.loads(text), tensors, int(version))


@contextlib.contextmanager
def as_damage(path: Path, verdict: str = "is damaged ({}). Restore a backup.") -> Iterator[None]:
    """Name the file in whatever goes wrong with what it holds."""
    try:
        yield
    except (
        ValueError,
        TypeError,
        LookupError,
        AttributeError,
        ArithmeticError,
        RecursionError,
        ImportError,
    ) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"{path} {verdict.format(cause)}") from None


def is_model(path: Path) -> bool:
    """Whether a file begins as one of these does, even if it is damaged."""
    with path.open("rb") as file:
        return file.read(64)[8:].startswith(b'{"__metadata__"')


def _unreadable(path: Path) -> ValueError:
    """Say why the safetensors library refused a file."""
    with path.open("rb") as file:
        start = file.read(64)
        length, size = int.from_bytes(start[:8], "little"), path.stat().st_size
        if size > 8 and not start[8:].startswith(b'{"__metadata__"'[: size - 8]):
            return ValueError(f"{path} is not a jaxcl model")
        with contextlib.suppress(ValueError, LookupError, TypeError):
            file.seek(8)
            header = json.loads(file.read(length)) if 8 + length <= size else {}
            ends = [
                entry["data_offsets"][1] for name, entry in header.items() if name != "__metadata__"
            ]
            if size < 8 + length + max(ends, default=0):
                return ValueError(f"{path} is cut short. Copy it again, or restore a backup.")
    return _altered(path)


def _altered(path: Path) -> ValueError:
    return ValueError(f"{path} has been altered or damaged since it was saved. Restore a backup.")
