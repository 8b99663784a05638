"""Saved models: one safetensors file with JSON metadata, as docs/file-format.md specifies."""

import contextlib
import errno
import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from jaxcl.estimators._columns import Columns
from jaxcl.estimators.continual import _codec as continual_codec
from jaxcl.estimators.continual._classifier import ContinualClassifier
from jaxcl.estimators.personal import _codec as personal_codec
from jaxcl.estimators.personal._ensemble import PersonalizedEnsemble
from jaxcl.runners._disk import replacing

Model = ContinualClassifier | PersonalizedEnsemble

VERSION = 1
KINDS: dict[str, tuple[Any, Any]] = {
    "ContinualClassifier": (ContinualClassifier, continual_codec),
    "PersonalizedEnsemble": (PersonalizedEnsemble, personal_codec),
}


def _checksum(description: str, tensors: Mapping[str, np.ndarray]) -> str:
    digest = hashlib.sha256(description.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype.name} {list(tensor.shape)}".encode())
        digest.update(tensor.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic) or hasattr(value, "tolist"):
        return value.tolist()
    raise ValueError(f"an option or id of type {type(value).__name__} cannot be saved")


def save(model: Model, path: str | os.PathLike[str]) -> None:
    """Write a model. Whatever happens, the path then holds the old file or the new one, whole."""
    kind = next((name for name, (cls, _) in KINDS.items() if isinstance(model, cls)), None)
    if kind is None:
        raise TypeError(f"only jaxcl's estimators can be saved, not {type(model).__name__}")
    options, learned = model.get_params(), model._learned
    options = {
        name: list(value.items()) if isinstance(value, Mapping) else value
        for name, value in options.items()
    }
    state, tensors = KINDS[kind][1].encode(learned) if learned else (None, {})
    columns = learned and [learned.columns.count, learned.columns.names]
    description = json.dumps(
        {"kind": kind, "options": options, "columns": columns, "state": state}, default=_plain
    )
    tensors = {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
    metadata = {
        "format": "jaxcl",
        "version": str(VERSION),
        "model": description,
        "sha256": _checksum(description, tensors),
    }
    try:
        with replacing(Path(path).resolve()) as temporary:
            safetensors.numpy.save_file(tensors, temporary, metadata)
    except (OSError, safetensors.SafetensorError) as error:
        cause = getattr(error, "strerror", None) or error
        number = getattr(error, "errno", None) or errno.EIO
        raise OSError(number, f"{path} was not written: {cause}") from None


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


def load(path: str | os.PathLike[str]) -> Model:
    """Read a model of either kind. Nothing in the file is executed."""
    path = Path(path)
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
    checksum = _checksum(metadata.get("model", ""), tensors)
    if version != str(VERSION) or metadata.get("sha256") != checksum:
        raise _altered(path)

    description = json.loads(metadata["model"])
    cls, codec = KINDS[description["kind"]]
    options = description["options"]
    if options.get("task_weights") is not None:
        options["task_weights"] = dict(options["task_weights"])
    model = cls(**options)
    if description["state"] is not None:
        count, names = description["columns"]
        columns = Columns(count, names and tuple(names))
        model._learned = codec.decode(description["state"], tensors, columns)
    return model
