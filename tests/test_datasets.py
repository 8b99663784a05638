import gzip
import io
import zipfile

import numpy as np
import pytest

from jaxcl import datasets


def write_idx(folder, spell):
    folder.mkdir()
    for stem in datasets.IDX_STEMS:
        shape = [3 if "train" in stem else 2, *[2, 2] * ("images" in stem)]
        data = (
            bytes([0, 0, 8, len(shape)])
            + np.array(shape, ">u4").tobytes()
            + bytes(range(np.prod(shape)))
        )
        name = spell(f"{stem}-ubyte")
        (folder / name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)


@pytest.mark.parametrize("spell", [str, "{}.gz".format, lambda name: name.replace("-idx", ".idx")])
def test_idx_files_as_published_or_unzipped(tmp_path, monkeypatch, spell):
    write_idx(tmp_path / "mnist", spell)
    monkeypatch.setenv("JAXCL_DATA", str(tmp_path))
    data = datasets.mnist()
    assert data.y.tolist() == [0, 1, 2, 0, 1]
    assert data.X[data.is_test].ravel().tolist() == list(range(8))


@pytest.mark.parametrize("form", ["unpacked", "zipped", "zipped twice"])
def test_har_as_published(tmp_path, form):
    place, inner = tmp_path / "uci-har", io.BytesIO()
    place.mkdir()
    with zipfile.ZipFile(inner, "w") as archive:
        for part in ("train", "test"):
            for name, text in {
                "X": "  2.5e-001 -1.0e+000\r\n",
                "y": "5\n",
                "subject": "7\n",
            }.items():
                archive.writestr(f"UCI HAR Dataset/{part}/{name}_{part}.txt", text)
    if form == "unpacked":
        zipfile.ZipFile(inner).extractall(place)
    elif form == "zipped":
        (place / "UCI HAR Dataset.zip").write_bytes(inner.getvalue())
    else:
        with zipfile.ZipFile(place / "download.zip", "w") as outer:
            outer.writestr("UCI HAR Dataset.zip", inner.getvalue())
    data = datasets.har(tmp_path)
    assert [each.tolist() for each in (data.X, data.y, data.subject, data.is_test)] == [
        [[0.25, -1]] * 2,
        [5, 5],
        [7, 7],
        [False, True],
    ]


@pytest.mark.parametrize("read", [datasets.mnist, datasets.fashion_mnist, datasets.har])
def test_a_missing_file_says_what_to_download_and_where_to_put_it(tmp_path, read):
    with pytest.raises(FileNotFoundError, match=f"Download it from https.* put it in {tmp_path}"):
        read(tmp_path)


def test_a_file_cut_short_is_named(tmp_path):
    write_idx(tmp_path / "mnist", "{}.gz".format)
    path = tmp_path / "mnist" / "t10k-images-idx3-ubyte.gz"
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match=r"t10k-images.* is damaged"):
        datasets.mnist(tmp_path)


def test_the_real_files(data_folder):
    assert np.bincount(datasets.mnist(data_folder).y[60_000:])[:3].tolist() == [980, 1135, 1032]
    assert datasets.fashion_mnist(data_folder).X.shape == (70_000, 28, 28)
    assert np.bincount(datasets.har(data_folder).y).tolist() == [
        0,
        1722,
        1544,
        1406,
        1777,
        1906,
        1944,
    ]
