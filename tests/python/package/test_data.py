import struct

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import croton as ct


@pytest.fixture
def wine(tmp_path):
    path = tmp_path / "wine.csv"
    path.write_text("pH;kind;quality\n3,5;red;5\n;white;6\n3,1;red;3\n2,9;rose;7\n")
    return path


def test_a_tables_columns(wine):
    frame = pd.read_csv(wine, sep=";", decimal=",")
    numbers = ct.Column(wine, exclude=["kind"], fill=0, dtype=np.float32)
    assert (numbers.shape, numbers.dtype) == ((4, 2), "float32")
    assert_array_equal(numbers.read(), frame[["pH", "quality"]].fillna(0).astype("float32"))
    assert_array_equal(ct.Column(wine, columns=-1), frame["quality"])
    assert ct.Column(wine, columns=("quality",)).shape == (4, 1)
    kind = ct.Column(wine, columns="kind")
    assert [kind.labels[code] for code in kind.read()] == list(frame["kind"])


def test_a_job_files_names_work_here(tmp_path):
    (tmp_path / "t.txt").write_text("1,5\t2\n3,5\t4\n")
    assert_array_equal(ct.Column(tmp_path / "t.txt", delimiter="tab"), [[1.5, 2], [3.5, 4]])
    np.save(tmp_path / "w.npy", np.int8([1, 2]))
    assert_array_equal(ct.load(tmp_path / "w.npy").numpy(), np.int8([1, 2]), strict=True)


def test_windows_of_bytes(tmp_path):
    (tmp_path / "book.txt").write_text("abcdefg")
    windows = ct.Column(tmp_path / "book.txt", format="bytes", window=3, stride=2)
    assert [bytes(row) for row in windows.read()] == [b"abc", b"cde", b"efg"]


def test_a_job_over_a_split(wine, session):
    whole = ct.Dataset({"y": ct.Column(wine, columns="quality"), "z": pd.Series([1, 2, 3, 4])})
    part = whole.split(where="y != 3", permute=1, rows=(1, None))
    expected = np.array([0, 1, 3])[np.random.RandomState(1).permutation(3)][1:]
    assert (part.rows, list(part)) == (2, ["y", "z"])
    assert_array_equal(part.indices, expected)
    y = ct.input("y", "int64", [None])
    outcome = session.run(ct.Job([ct.Phase({y: part["y"]}, write={"y.npy": y * 10 + ct.row()})]))
    assert_array_equal(outcome.written("y.npy"), np.array([5, 6, 3, 7])[expected] * 10 + expected)


def test_mistakes(wine):
    for kind, words, mistake in [
        (ct.Error, "qualty", lambda: ct.Column(wine, columns="qualty")),
        (TypeError, "`delimiter`", lambda: ct.Column(wine, delimiter=";;")),
        (ValueError, "`window`", lambda: ct.Column(wine, stride=2)),
        (KeyError, "'b'", lambda: ct.Dataset({"a": [1]})["b"]),
        (ValueError, "`mode`", lambda: ct.SmallNorb(mode="left")),
        (ct.DataError, "nowhere", lambda: ct.SmallNorb("nowhere").load("train")),
    ]:
        with pytest.raises(kind, match=words):
            mistake()


def test_small_norb(tmp_path, rng):
    images = rng.integers(0, 256, (10, 2, 6, 6), "uint8")
    parts = {
        "dat": images,
        "cat": np.arange(10, dtype="int32") % 5,
        "info": np.zeros((10, 4), "int32"),
    }
    for part, array in parts.items():
        magic, lengths = 0x1E3D4C55 - (part != "dat"), (*array.shape, 1, 1)[: max(3, array.ndim)]
        header = struct.pack(f"<{2 + len(lengths)}i", magic, array.ndim, *lengths)
        name = f"smallnorb-5x46789x9x18x6x2x96x96-training-{part}.mat"
        (tmp_path / name).write_bytes(header + array.tobytes())
    norb = ct.SmallNorb(tmp_path, mode="mono", downsample=4, normalize=True, ntrain=7, nvalid=5)
    train, order = norb.load("train"), np.random.RandomState(1).permutation(10)
    assert (norb.n_classes, norb.img_shape, norb.load_file("train").rows) == (5, (2, 2), 10)
    assert_array_equal(train.indices, order[:7])
    assert_allclose(train["x"], images[order[:7], 0, ::4, ::4].reshape(7, 4) / 255, rtol=1e-6)
    with pytest.warns(UserWarning, match="nvalid"):
        assert_array_equal(norb.load("valid")["y"], order[7:] % 5)
