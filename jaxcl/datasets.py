"""Readers for the public data sets that the benchmarks use. Nothing is downloaded or shipped.

Each takes the data folder, or finds it in the environment variable `JAXCL_DATA`.
"""

import gzip
import io
import os
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np

__all__ = ["Dataset", "fashion_mnist", "har", "mnist"]

Folder = str | os.PathLike[str] | None

IDX_STEMS = ("train-images-idx3", "t10k-images-idx3", "train-labels-idx1", "t10k-labels-idx1")
HAR_ROOT = "UCI HAR Dataset"
HAR_SOURCE = "https://archive.ics.uci.edu/dataset/240"


@dataclass(frozen=True)
class Dataset:
    """All rows, the standard training rows first."""

    X: np.ndarray  # images as uint8 (rows, 28, 28), features as float32 (rows, features)
    y: np.ndarray  # the publishers' class numbers
    is_test: np.ndarray
    subject: np.ndarray | None = None


def locate(folder: Folder, name: str) -> Path:
    """The folder of one data set."""
    return Path(folder or os.environ.get("JAXCL_DATA") or "data").expanduser() / name


def _missing(what: str, source: str, place: Path) -> FileNotFoundError:
    return FileNotFoundError(
        f"{what} is missing. Download it from {source} and put it in {place}, "
        "or name another data folder with --data or JAXCL_DATA."
    )


def _idx(place: Path, stem: str, source: str) -> np.ndarray:
    name = f"{stem}-ubyte"
    spellings = (f"{name}.gz", name, name.replace("-idx", ".idx"))
    path = next((place / each for each in spellings if (place / each).is_file()), None)
    if path is None:
        raise _missing(f"{name}.gz", source, place)
    try:
        data = path.read_bytes()
        data = gzip.decompress(data) if data[:2] == b"\x1f\x8b" else data  # Browsers may unzip.
        if data[:4] != bytes([0, 0, 8, int(stem[-1])]):
            raise ValueError("it is not an IDX file of bytes")
        shape = np.frombuffer(data, ">u4", count=data[3], offset=4)
        return np.frombuffer(data, np.uint8, offset=4 + 4 * data[3]).reshape(shape)
    except (ValueError, EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"{path} is damaged ({error}). Download it again from {source}.") from None


def _images(place: Path, source: str) -> Dataset:
    train, test, train_labels, test_labels = (_idx(place, stem, source) for stem in IDX_STEMS)
    if (len(train), len(test)) != (len(train_labels), len(test_labels)):
        raise ValueError(f"the images and labels in {place} differ in number")
    y = np.concatenate([train_labels, test_labels]).astype(int)
    return Dataset(np.concatenate([train, test]), y, np.arange(len(y)) >= len(train))


def mnist(folder: Folder = None) -> Dataset:
    """MNIST (LeCun, Cortes and Burges), from its four IDX files in `mnist/`, gzipped or not."""
    return _images(locate(folder, "mnist"), "https://github.com/cvdfoundation/mnist")


def fashion_mnist(folder: Folder = None) -> Dataset:
    """Fashion-MNIST (Xiao, Rasul and Vollgraf), from its four IDX files in `fashion-mnist/`."""
    source = "https://github.com/zalandoresearch/fashion-mnist"
    return _images(locate(folder, "fashion-mnist"), source)


def har(folder: Folder = None) -> Dataset:
    """UCI HAR (Anguita, Ghio, Oneto, Parra and Reyes-Ortiz), from `uci-har/`.

    That holds the publishers' archive, zipped or unpacked, or `har.npz` with this class's fields.
    """
    place = locate(folder, "uci-har")
    try:
        if (place / "har.npz").is_file():
            with np.load(place / "har.npz") as saved:
                y, subject = saved["y"].astype(int), saved["subject"].astype(int)
                return Dataset(saved["X"], y, saved["is_test"], subject)
        return _published_har(_har_root(place))
    except (ValueError, KeyError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        message = f"the data in {place} is damaged ({error}). Download it again from {HAR_SOURCE}."
        raise ValueError(message) from None


def _har_root(place: Path) -> Path | zipfile.Path:
    roots: list[Path | zipfile.Path] = [place, place / HAR_ROOT]
    for path in sorted(place.glob("*.zip")):
        archive = zipfile.Path(io.BytesIO(path.read_bytes()))
        inner = archive / f"{HAR_ROOT}.zip"  # The repository wraps the authors' archive in its own.
        roots.append(
            (zipfile.Path(io.BytesIO(inner.read_bytes())) if inner.exists() else archive) / HAR_ROOT
        )
    for root in roots:
        if (root / "train" / "X_train.txt").exists():
            return root
    raise _missing(f'"{HAR_ROOT}.zip"', HAR_SOURCE, place)


def _published_har(root: Path | zipfile.Path) -> Dataset:
    def read(name: str, part: str, dtype: type) -> np.ndarray:
        path = root / part / f"{name}_{part}.txt"
        if not path.exists():
            raise ValueError(f"it has no {part}/{path.name}")
        return np.loadtxt(io.BytesIO(path.read_bytes()), dtype, ndmin=2)

    X, y, subject = (
        [read(name, part, dtype) for part in ("train", "test")]
        for name, dtype in [("X", np.float32), ("y", int), ("subject", int)]
    )
    if len({tuple(map(len, parts)) for parts in (X, y, subject)}) > 1:
        raise ValueError("its features, labels and subjects differ in number")
    is_test = np.repeat([False, True], [len(part) for part in y])
    return Dataset(np.vstack(X), np.vstack(y)[:, 0], is_test, np.vstack(subject)[:, 0])
