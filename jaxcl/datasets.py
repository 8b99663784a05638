"""Read the public data sets that the benchmarks use. Nothing is downloaded, and none is shipped.

Each reader takes the data folder. By default that is the one named by the environment variable
`JAXCL_DATA`, or else `data`. If a file is missing, the `FileNotFoundError` says where to get it and
where to put it. A damaged file is a `ValueError`.
"""

import contextlib
import gzip
import io
import os
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from jaxcl._core.checks import require
from jaxcl._core.containers import container

__all__ = ["Dataset", "fashion_mnist", "har", "mnist"]

Folder = str | os.PathLike[str] | None

IDX_STEMS = ("train-images-idx3", "t10k-images-idx3", "train-labels-idx1", "t10k-labels-idx1")
HAR_ROOT = "UCI HAR Dataset"
DAMAGE = ValueError, KeyError, EOFError, gzip.BadGzipFile, zipfile.BadZipFile, zlib.error


@container
class Dataset:
    """All the rows of a data set, with the standard training rows first.

    Attributes:
        X: Images (rows, 28, 28) as uint8, or features (rows, features) as float32.
        y: The publishers' class numbers (rows,).
        is_test: Whether each row (rows,) is in the standard test set.
        subject: The number of the person whom each row (rows,) is of, or None for images.
    """

    X: np.ndarray
    y: np.ndarray
    is_test: np.ndarray
    subject: np.ndarray | None = None


def locate(folder: Folder, name: str) -> Path:
    """Return the folder of one data set within the data folder."""
    return Path(folder or os.environ.get("JAXCL_DATA") or "data").expanduser() / name


@contextlib.contextmanager
def _reading(path: Path, source: str) -> Iterator[None]:
    """Turn a failure to read a file into an error that says how to get a sound copy."""
    try:
        yield
    except FileNotFoundError:
        raise FileNotFoundError(
            f"{path.name} is missing. Download it from {source} and put it in {path.parent}, "
            "or name another data folder with --data or JAXCL_DATA."
        ) from None
    except DAMAGE as why:
        raise ValueError(f"{path} is damaged ({why}). Download it again from {source}.") from None


def _read_idx(place: Path, stem: str, source: str) -> np.ndarray:
    """Read an IDX file of bytes. Browsers and unzippers leave it under one of three names."""
    name = f"{stem}-ubyte"
    paths = [place / each for each in (f"{name}.gz", name, name.replace("-idx", ".idx"))]
    path = next(filter(Path.is_file, paths), paths[0])
    with _reading(path, source):
        data = path.read_bytes()
        data = gzip.decompress(data) if data[:2] == b"\x1f\x8b" else data
        require(data[:4] == bytes([0, 0, 8, int(stem[-1])]), "it is not an IDX file of bytes")
        shape = np.frombuffer(data, ">u4", count=data[3], offset=4)
        return np.frombuffer(data, np.uint8, offset=4 + 4 * data[3]).reshape(shape)


def _read_images(place: Path, source: str) -> Dataset:
    train, test, train_labels, test_labels = (_read_idx(place, stem, source) for stem in IDX_STEMS)
    match = (len(train), len(test)) == (len(train_labels), len(test_labels))
    require(match, f"the images and labels in {place} differ in number")
    y = np.concatenate([train_labels, test_labels]).astype(int)
    return Dataset(np.concatenate([train, test]), y, np.arange(len(y)) >= len(train))


def mnist(folder: Folder = None) -> Dataset:
    """Read MNIST (LeCun, Cortes and Burges): 70,000 images of handwritten digits.

    Args:
        folder: The data folder. Its `mnist/` holds the four IDX files, gzipped or not.

    Returns:
        A `Dataset` whose last 10,000 rows are the test set.
    """
    return _read_images(locate(folder, "mnist"), "https://github.com/cvdfoundation/mnist")


def fashion_mnist(folder: Folder = None) -> Dataset:
    """Read Fashion-MNIST (Xiao, Rasul and Vollgraf): 70,000 images of ten kinds of clothing.

    Args:
        folder: The data folder. Its `fashion-mnist/` holds the four IDX files, gzipped or not.

    Returns:
        A `Dataset` whose last 10,000 rows are the test set.
    """
    source = "https://github.com/zalandoresearch/fashion-mnist"
    return _read_images(locate(folder, "fashion-mnist"), source)


def har(folder: Folder = None) -> Dataset:
    """Read UCI HAR (Anguita, Ghio, Oneto, Parra and Reyes-Ortiz): phone sensors of 30 people.

    Args:
        folder: The data folder. Its `uci-har/` holds the publishers' archive, zipped or unpacked,
            or else `har.npz` with the fields of `Dataset`.

    Returns:
        A `Dataset` of 561 features, with six activities numbered from 1, and each row's `subject`.
    """
    place, source = locate(folder, "uci-har"), "https://archive.ics.uci.edu/dataset/240"
    if (path := place / "har.npz").is_file():
        with _reading(path, source), np.load(path) as saved:
            y, subject = saved["y"].astype(int), saved["subject"].astype(int)
            return Dataset(saved["X"], y, saved["is_test"], subject)
    for path in [place, place / HAR_ROOT, *sorted(place.glob("*.zip"))]:
        with _reading(path, source):
            root = _unzipped(path.read_bytes()) if path.is_file() else path
            if (root / "train" / "X_train.txt").exists():
                return _read_har(root)
    with _reading(place / f"{HAR_ROOT}.zip", source):
        raise FileNotFoundError


def _unzipped(archive: bytes) -> zipfile.Path:
    """Return the data's folder in an archive. UCI wraps the authors' archive in one of its own."""
    root = zipfile.Path(io.BytesIO(archive))
    inner = root / f"{HAR_ROOT}.zip"
    return _unzipped(inner.read_bytes()) if inner.exists() else root / HAR_ROOT


def _read_har(root: Path | zipfile.Path) -> Dataset:
    def read(name: str, dtype: type[np.number]) -> tuple[np.ndarray, int]:
        """Return a table's training rows and then its test rows, and the number of the first."""
        paths = [root / part / f"{name}_{part}.txt" for part in ("train", "test")]
        require(all(path.exists() for path in paths), f"it lacks a file of {name}")
        train, test = (np.loadtxt(io.BytesIO(path.read_bytes()), dtype, ndmin=2) for path in paths)
        return np.vstack([train, test]), len(train)

    tables = read("X", np.float32), read("y", np.int_), read("subject", np.int_)
    sizes = {(len(table), training_rows) for table, training_rows in tables}
    require(len(sizes) == 1, "its features, labels and subjects differ in number")
    (X, training_rows), (y, _), (subject, _) = tables
    return Dataset(X, y[:, 0], np.arange(len(y)) >= training_rows, subject[:, 0])
