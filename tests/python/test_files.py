"""Croton reads what NumPy writes, and NumPy reads what Croton writes."""

import gzip
import io
import itertools

import numpy as np
import pytest
from numpy.lib.format import write_array

DTYPES = ["b1", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8", "c8", "c16"]

ONE_COLUMN = """
[data.all]
x = "x.npy"

[[phase]]
data = "all"
"""


def sample(rng, dtype, shape):
    real, imaginary = rng.uniform(0, 100, (2, *shape))
    match np.dtype(dtype).kind:
        case "b":
            return real < 50
        case "c":
            return (real + 1j * imaginary).astype(dtype)
        case "u":
            return real.astype(dtype)
        case _:
            return (real - 50).astype(dtype)


@pytest.mark.parametrize("pack", [bytes, gzip.compress], ids=["plain", "gzip"])
@pytest.mark.parametrize("version", [1, 2, 3])
def test_every_layout_is_read(croton, rng, version, pack):
    arrays = {}
    for dtype, (end, mark), order in itertools.product(DTYPES, [("le", "<"), ("be", ">")], "CF"):
        name = f"{dtype}_{end}_{order}"
        arrays[name] = sample(rng, dtype, (7, 2, 3))
        file = io.BytesIO()
        write_array(file, arrays[name].astype(mark + dtype, order=order), version=(version, 0))
        (croton.folder / name).write_bytes(pack(file.getvalue()))
    columns = "\n".join(f'{name} = "{name}"' for name in arrays)
    writes = "\n".join(f'"{name}.npy" = "{name}"' for name in arrays)

    phase = f'[[phase]]\ndata = "all"\nbatch = 3\n[phase.write]\n{writes}'
    out = croton.run(f"[data.all]\n{columns}\n{phase}").out

    for name, array in arrays.items():
        np.testing.assert_array_equal(np.load(out / f"{name}.npy"), array, name, strict=True)


@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize("lockstep", [False, True], ids=["whole-batches", "shards"])
def test_written_rows_are_in_the_datasets_order_and_from_the_last_epoch(
    croton, rng, workers, lockstep
):
    x = rng.normal(size=(101, 2, 3)).astype("float32")
    croton.save(x=x)
    job = f"""
epochs = 2
{"shards = 4" if lockstep else ""}
graph = "steps_taken = shared(0.0)"
{ONE_COLUMN}
batch = 16
shuffle = true
{'update = { steps_taken = "steps_taken + 1" }' if lockstep else ""}
write = {{ "doubled.npy" = "2 * x", "deep/rows.npy" = "row + 1000 * epoch" }}
"""
    out = croton.run(job, workers).out
    np.testing.assert_array_equal(np.load(out / "doubled.npy"), 2 * x, strict=True)
    np.testing.assert_array_equal(
        np.load(out / "deep/rows.npy"), 1000 + np.arange(101), strict=True
    )


def test_a_job_copied_with_its_markdown_fence_is_told_so(croton):
    assert "copied from Markdown" in croton.refusal(f"```toml{ONE_COLUMN}```\n")


def test_a_pixel_of_255_is_normalised_to_one(croton):
    pixels = np.arange(256, dtype="uint8")
    croton.save(x=pixels)
    scaled = np.load(croton.run(ONE_COLUMN + 'write = { "y.npy" = "x / 255" }').out / "y.npy")
    assert scaled[255] == 1.0
    np.testing.assert_array_equal(scaled, pixels.astype(scaled.dtype) / 255)


@pytest.mark.parametrize(
    ("array", "cause"),
    [
        (np.array([{}, []], dtype=object), "pickles are never loaded"),
        (np.zeros(2, dtype=[("é", "i4"), ("b", [("c", "f4")])]), "structured"),
        (np.array(["a", "bc"]), "text"),
        (np.array(["2020-01-01"], dtype="datetime64[D]"), "dates"),
    ],
    ids=["object", "structured", "text", "dates"],
)
def test_arrays_that_are_not_numbers_are_refused(croton, array, cause):
    croton.save(x=array)
    message = croton.refusal(ONE_COLUMN + 'accumulate = { n = "count(x)" }')
    assert "x.npy" in message
    assert cause in message
