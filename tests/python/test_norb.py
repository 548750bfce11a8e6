"""The smallNORB loader, on generated files, beside what NumPy makes of them."""

import gzip
import json
import struct
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

ROWS = 24300
STEMS = ["smallnorb-5x46789x9x18x6x2x96x96-training", "smallnorb-5x01235x9x18x6x2x96x96-testing"]
SETS = ["train", "valid", "test"]
EXAMPLE = Path(__file__).parents[2] / "examples/norb-convnet.toml"


def header(magic, shape):
    return struct.pack(
        f"<{2 + max(3, len(shape))}i", magic, len(shape), *[*shape, 1, 1][: max(3, len(shape))]
    )


def write_set(folder, stem, rng, images, pack=False):
    """`images` may be a shape, which gives a sparse file of zeros."""
    info = rng.integers(0, 6, (ROWS, 4), "int32")
    info[:, 0] = rng.permutation(np.resize([4, 6, 7, 8, 9], ROWS))
    arrays = {"dat": images, "cat": np.arange(ROWS, dtype="int32") % 5, "info": info}
    folder.mkdir(parents=True, exist_ok=True)
    for part, array in arrays.items():
        magic = 0x1E3D4C55 if part == "dat" else 0x1E3D4C54
        path = folder / f"{stem}-{part}.mat{'.gz' if pack else ''}"
        with gzip.open(path, "wb", 1) if pack else path.open("wb") as file:
            if isinstance(array, tuple):
                file.truncate(file.write(header(magic, array)) + np.prod(array))
            else:
                file.write(header(magic, array.shape) + array.tobytes())
    return arrays


@pytest.fixture
def small(croton, rng):
    """The real number of rows, with small images. The testing files are left gzipped."""
    images = rng.integers(0, 256, (2, ROWS, 2, 5, 5), "uint8")
    folder = croton.folder / "norb_small/original"
    return [write_set(folder, STEMS[at], rng, images[at], pack=at == 1) for at in (0, 1)]


def job(options, sets=SETS):
    def phase(name):
        files = ", ".join(
            f'"{name}-{value}.npy" = "{value}"' for value in ["x", "y", "info", "row"]
        )
        return f'[[phase]]\ndata = "{name}"\nwrite = {{ {files} }}\n'

    keys = "".join(f"{key} = {json.dumps(value)}\n" for key, value in options.items())
    return f"[norb]\n{keys}{''.join(map(phase, sets))}"


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"mode": "mono", "downsample": 2, "normalize": True, "valid_variant": 9},
        {"dtype": "int16", "ntrain": 100, "nvalid": 50, "ntest": 7, "seed": 12},
        {"normalize": True, "dtype": "float64", "valid_variant": 4, "ntrain": 30000, "nvalid": 9},
    ],
    ids=["defaults", "variant", "counts", "clamped"],
)
def test_each_set_is_numpys(croton, small, options):
    random = np.random.RandomState(options.get("seed", 1))
    ntrain, nvalid = options.get("ntrain", 19440), options.get("nvalid", 4860)
    if "valid_variant" in options:
        is_valid = small[0]["info"][:, 0] == options["valid_variant"]
        train = random.permutation(np.flatnonzero(~is_valid))[:ntrain]
        valid = random.permutation(np.flatnonzero(is_valid))[:nvalid]
    else:
        train, valid, _ = np.split(random.permutation(ROWS), [ntrain, ntrain + nvalid])
    test = np.arange(options.get("ntest", ROWS))

    out = croton.run(job(options)).out

    step, cameras = options.get("downsample", 1), 1 if "mode" in options else 2
    for name, rows, files in zip(SETS, [train, valid, test], [small[0], *small], strict=True):
        x = files["dat"][rows, :cameras, ::step, ::step].reshape(len(rows), -1)
        x = x.astype(options.get("dtype", "float32" if "normalize" in options else "uint8"))
        x = x / 255 if "normalize" in options else x
        expected = {"x": x, "y": files["cat"][rows], "info": files["info"][rows], "row": rows}
        for value, array in expected.items():
            assert_array_equal(np.load(out / f"{name}-{value}.npy"), array, value, strict=True)


def test_options_that_cannot_hold_are_refused_and_counts_are_clamped_aloud(croton, small):
    for options, phrase in [
        ({"valid_variant": 5}, "4, 6, 7, 8 or 9"),
        ({"normalize": True, "dtype": "uint8"}, "float `dtype`"),
        ({"dtype": "int8"}, "255"),
        ({"downsample": 0}, "at least 1"),
        ({"mode": "stero"}, "did you mean `stereo`"),
        ({"ntrain": ROWS}, "no rows are left for smallNORB's `valid`"),
        ({"dir": "elsewhere"}, "download smallNORB"),
    ]:
        assert phrase in croton.refusal(job(options))
    (croton.folder / "job.toml").write_text(job({"ntest": 99999}, ["test"]))
    assert "`ntest` is 99999, but only 24300" in croton.command("check", "job.toml").stderr


def test_the_example_runs_on_files_of_the_real_shape(croton, rng, monkeypatch):
    for stem in STEMS:
        write_set(croton.folder / "root/norb_small/original", stem, rng, (ROWS, 2, 96, 96))
    monkeypatch.setenv("CROTON_DATA_ROOT", "root")
    phases = croton.report("check", EXAMPLE)["phases"]
    assert [phases[name]["rows"] for name in SETS] == [19440, 4860, 24300]
    shorter = ["epochs=1", "norb.ntrain=128", "norb.nvalid=64", "norb.ntest=64"]
    result = croton.report("run", EXAMPLE, "--workers=2", *(f"--set={key}" for key in shorter))
    assert result["steps"] == 2
    assert np.sum(result["accumulators"]["test.confusion"]) == 64
