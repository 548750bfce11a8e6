"""A table is read as its writer meant it: with its index, categories, units and nested lists."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from numpy.testing import assert_array_equal
from safetensors.torch import save_file, save_model
from test_tables import job_over, read_back


def read(croton, keys):
    return read_back(croton, x=keys)["x"]


def refusal(croton, keys):
    return croton.refusal(job_over({"x": keys}, '"x.npy" = "x"'))


def shuffled(rng):
    frame = pd.DataFrame({"a": rng.normal(size=8), "b": rng.normal(size=8), "y": [0] * 4 + [1] * 4})
    return frame.sample(frac=1, random_state=1)


INDEXES = {
    "unnamed": lambda frame: frame,
    "text": lambda frame: frame.set_axis([f"r{at}" for at in frame.index]),
    "dates": lambda frame: frame.set_axis(pd.to_datetime(frame.index, unit="D")),
    "two levels": lambda frame: frame.set_axis(pd.MultiIndex.from_arrays([frame.index] * 2)),
}


@pytest.mark.parametrize("save", ["to_parquet", "to_csv"])
@pytest.mark.parametrize("index", INDEXES)
def test_pandas_index_is_no_feature(croton, rng, save, index):
    frame = INDEXES[index](shuffled(rng))
    getattr(frame, save)(croton.folder / "t")
    got = read_back(croton, x='file = "t", exclude = ["y"]', y='file = "t", columns = -1')
    assert_array_equal(got["x"], frame[["a", "b"]])
    assert_array_equal(got["y"], frame["y"])
    assert croton.report("stats", "t")["columns"] == ["a", "b", "y"]


def test_an_index_is_read_if_it_is_named(croton, rng):
    frame = shuffled(rng)
    frame.to_csv(croton.folder / "csv")
    frame.rename_axis("id").to_parquet(croton.folder / "named")
    frame.set_axis(pd.RangeIndex(30, 6, -3, name="id")).to_parquet(croton.folder / "range")
    got = read_back(
        croton,
        first='file = "csv", columns = 0',
        rest='file = "csv", exclude = [0]',
        named='file = "named", columns = "id"',
        others='file = "named"',
        range='file = "range", columns = ["y", "id"]',
    )
    assert_array_equal(got["first"], frame.index)
    assert_array_equal(got["named"], frame.index)
    assert_array_equal(got["rest"], frame)
    assert_array_equal(got["others"], frame)
    assert_array_equal(got["range"], np.column_stack([frame["y"], range(30, 6, -3)]))
    assert croton.report("inspect", "named")["index"] == ["id"]


def test_an_unnamed_index_that_was_moved_is_refused_until_it_is_placed(croton):
    (croton.folder / "t").write_text("a,,y\n0.5,7,1\n1.5,3,0\n2.5,4,1\n")
    refused = croton.command("stats", "t")
    assert refused.returncode == 2
    assert "column 1, counted from 0, has no name" in refused.stderr
    got = read_back(croton, rest='file = "t", exclude = [1]', it='file = "t", columns = 1')
    assert_array_equal(got["rest"], [[0.5, 1], [1.5, 0], [2.5, 1]])
    assert_array_equal(got["it"], [7, 3, 4])


def test_an_index_that_was_saved_again_as_a_column_is_no_feature(croton, rng):
    frame = shuffled(rng)
    frame.to_csv(croton.folder / "once")
    pd.read_csv(croton.folder / "once", dtype=str).to_csv(croton.folder / "twice")
    pq.write_table(pa.Table.from_pandas(frame).replace_schema_metadata(), croton.folder / "bare")
    frame.assign(**{"Unnamed: 0": frame.index}).to_parquet(croton.folder / "last")
    files = {name: f'file = "{name}"' for name in ["twice", "bare", "last"]}
    for values in read_back(croton, **files).values():
        assert_array_equal(values, frame)


@pytest.mark.parametrize("values", [[0.5, 0.7, 0.9], [3, 1, 3]])
def test_a_series_with_its_index_is_a_vector(croton, values):
    pd.Series(values).to_csv(croton.folder / "t")
    assert_array_equal(read(croton, 'file = "t"'), np.array(values), strict=True)


@pytest.mark.parametrize(
    ("text", "keys"),
    [
        ("a b\ng1 10 4\ng2 20 5\ng3 30 6\n", ", header = true"),
        ('"a" "b"\n"g1" 10 4\n"g2" 20 5\n"g3" 30 6\n', ""),
        ('"a","b"\n"3",10,4\n"1",20,5\n"2",30,6\n', ""),
        ("a\tb\ng1\t10\t4\ng2\t20\t5\ng3\t30\t6\n", ""),
        ("a b\n3 10 4\n1 20 5\n2 30 6\n", ", header = true, skip = 0"),
        ('"","a","b"\n"1",10,4\n"2",20,5\n"3",30,6\n', ""),
        ("My data\nname a b\ng1 10 4\ng2 20 5\ng3 30 6\n", ', header = true, exclude = "name"'),
        ("# a b\n10.0 4\n20 5\n30 6\n", ", header = true"),
    ],
)
def test_r_row_names_are_no_feature_and_no_row_is_lost(croton, text, keys):
    (croton.folder / "t").write_text(text)
    got = read_back(croton, x=f'file = "t"{keys}', b=f'file = "t", columns = "b"{keys}')
    assert_array_equal(got["x"], [[10, 4], [20, 5], [30, 6]])
    assert_array_equal(got["b"], [4, 5, 6])


@pytest.mark.parametrize(
    ("text", "keys", "phrase"),
    [
        ("a b\ng1 10 4\ng2 20 5\n", "", "a title, or a header"),
        ("leaf length  leaf width\n1.5 2\n2.5 3\n", ", header = true", "line 1 has 4 cells"),
        ("a,b\n1.5,2,3\n1.5,4,5\n", ", header = true", "line 1 has 2 cells"),
        ("0\n0.5\n0.7\n0.9\n", "", "set `header`"),
        ("0\n1e-05\n2e-05\n", "", "set `header`"),
        ("0,1,2\n5,3,8\n4,4,9\n", "", "set `header`"),
        (",3,7\n0,5,3\n1,4,4\n", "", "set `header`"),
    ],
)
def test_a_first_line_that_could_be_either_is_refused(croton, text, keys, phrase):
    (croton.folder / "t").write_text(text)
    assert phrase in refusal(croton, f'file = "t"{keys}')


def test_pandas_numbers_are_a_header_where_the_rows_show_it(croton):
    files = {"mixed": "0,1,2\nb,5,1\na,7,2\n", "labels": "0\n2\n", "told": "0\n0.5\n0.7\n"}
    for name, text in files.items():
        (croton.folder / name).write_text(text)
    got = read_back(
        croton,
        mixed='file = "mixed"',
        labels='file = "labels"',
        told='file = "told", header = true',
    )
    assert_array_equal(got["mixed"], [[1, 5, 1], [0, 7, 2]])
    assert_array_equal(got["labels"], [0, 2])
    assert_array_equal(got["told"], [0.5, 0.7])


@pytest.mark.parametrize("ordered", [True, False])
@pytest.mark.parametrize("writer", ["pandas", "arrow"])
def test_categories_keep_their_order_and_unused_ones_their_codes(croton, ordered, writer):
    levels = ["none", "low", "mid", "high", "top"]
    size = pd.Categorical(["high", "low", None, "mid", "low"], levels, ordered)
    table = pa.Table.from_pandas(pd.DataFrame({"n": range(5), "size": size}))
    table = table if writer == "pandas" else table.replace_schema_metadata()
    pq.write_table(table, croton.folder / "t", row_group_size=2)
    codes = np.where(size.codes < 0, len(levels), size.codes)
    got = read_back(croton, size='file = "t", columns = "size"', all='file = "t"')
    assert_array_equal(got["size"], codes)
    assert_array_equal(got["all"][:, 1], codes)
    assert croton.report("inspect", "t")["fields"][1]["categories"] == levels


def test_categories_that_were_cast_to_text_are_sorted(croton):
    table = pa.Table.from_pandas(pd.DataFrame({"c": pd.Categorical(["b", "c", "a"])}))
    pq.write_table(table.set_column(0, "c", table["c"].cast(pa.string())), croton.folder / "t")
    assert_array_equal(read(croton, 'file = "t"'), [1, 2, 0])


def test_nested_lists_keep_their_shape(croton, rng):
    cube = rng.integers(0, 99, (70, 2, 3, 4))
    is_gap = np.arange(70) % 9 == 0
    gaps = pa.array(cube.tolist(), mask=is_gap)
    pq.write_table(
        pa.table({"c": cube.tolist(), "gaps": gaps, "n": range(70)}), croton.folder / "t"
    )
    pq.write_table(pa.table({"m": [[[1, 2], [3, 4]]] * 70}), croton.folder / "one")
    pq.write_table(pa.table({"m": [[[1, 2], [3, 4]], [[5, 6]]] * 35}), croton.folder / "short")
    records = np.zeros(70, [("c", "i8", (2, 3, 4))])
    records["c"] = cube
    croton.save(records=records)
    got = read_back(
        croton,
        cube='file = "t", columns = "c"',
        gaps='file = "t", columns = "gaps"',
        matrix='file = "t", columns = ["n", "c"]',
        one='file = "one"',
        padded='file = "short", pad = 2, fill = 0',
        records='file = "records.npy"',
    )
    assert_array_equal(got["cube"], cube, strict=True)
    assert_array_equal(got["records"], cube, strict=True)
    assert_array_equal(got["gaps"], np.where(is_gap[:, None, None, None], np.nan, cube))
    assert_array_equal(got["matrix"], np.column_stack([range(70), cube.reshape(70, -1)]))
    assert_array_equal(got["one"], [[[1, 2], [3, 4]]] * 70)
    assert_array_equal(got["padded"], [[[1, 2], [3, 4]], [[5, 6], [0, 0]]] * 35)


@pytest.mark.parametrize(
    "second", [[[1], [2, 3, 4]], [[1], [2], [3], [4]], [[1, 2, 3, 4]], [[1, 2], None], [[], []]]
)
def test_uneven_nested_lists_are_refused(croton, second):
    pq.write_table(pa.table({"m": [[[1, 2], [3, 4]], second], "n": [1, 2]}), croton.folder / "t")
    assert "row 1, column `m`: an array needs" in refusal(croton, 'file = "t", columns = "m"')
    assert croton.report("stats", "t")["columns"] == ["n"]


def test_parquet_numbers_can_be_taken_as_text(croton):
    table = pa.table({"n": [10, 9, None], "ok": [True, False, None], "f": [10.0, 0.5, np.nan]})
    pq.write_table(table, croton.folder / "t")
    rows = croton.report("inspect", "t", "--dtype=text")["first_rows"]
    assert rows == [["10", "true", "10"], ["9", "false", "0.5"], [None, None, None]]
    assert_array_equal(read(croton, 'file = "t", columns = "n", dtype = "text"'), [1, 2, 0])


@pytest.mark.parametrize("save", ["to_parquet", "to_csv"])
def test_one_column_of_a_matrix_can_be_taken_as_text(croton, save):
    getattr(pd.DataFrame({"x": [7, 8, 9], "zip": [30, 10, 30]}), save)(croton.folder / "t")
    got = read(croton, 'file = "t", classes = { zip = ["30", "20", "10"] }')
    assert_array_equal(got, [[7, 0], [8, 2], [9, 0]])


def test_a_time_that_nanoseconds_cannot_hold_is_refused(croton):
    table = pa.table({"t": np.array(["9999-12-31"], "datetime64[ms]")})
    pq.write_table(table, croton.folder / "t", use_deprecated_int96_timestamps=True)
    assert "INT96" in refusal(croton, 'file = "t", columns = "t"')


@pytest.mark.parametrize(
    ("encoding", "data", "phrase"),
    [
        (None, "n,name\n1,a\n2,Zoë\n".encode("latin1"), "line 3 has bytes that are not UTF-8"),
        (None, b"n,name\n" + b"1,a\n" * 30_000 + b"2,\xeb\n", "line 30002 has bytes"),
        (None, "n,name\n1,Zoë".encode()[:-1], "line 2 has bytes"),
        (None, "n,name\n1,a\n".encode("utf-16-le"), "UTF-16"),
        ("gbk", b"n,name\n1,\x81\n", "line 2 has bytes that are not GBK"),
    ],
    ids=["latin-1", "far down", "cut short", "no mark", "named"],
)
def test_bytes_that_do_not_decode_are_refused(croton, encoding, data, phrase):
    (croton.folder / "t").write_bytes(data)
    message = refusal(croton, 'file = "t"' + (f', encoding = "{encoding}"' if encoding else ""))
    assert phrase in message
    assert "`encoding`" in message


def start_from(croton, init, **shapes):
    graph = "\n".join(f"{name} = shared(zeros({shape}))" for name, shape in shapes.items())
    total = " + ".join(f"sum({name})" for name in shapes)
    croton.save(x=np.zeros(1, "float32"))
    job = f'init = {init}\ngraph = """\n{graph}\n"""\n[data.all]\nx = "x.npy"\n'
    return croton.run(f'{job}[[phase]]\ndata = "all"\naccumulate.s = "sum(x + {total})"').variables


@pytest.mark.parametrize("names", [["embed", "head"], ["embed"], ["head"]])
def test_a_tied_weight_loads_under_any_of_its_names(croton, names):
    model = torch.nn.Module()
    model.embed = model.head = torch.nn.Parameter(torch.arange(6.0).reshape(3, 2))
    save_model(model, croton.folder / "w")
    variables = start_from(croton, '"w"', **{name: [3, 2] for name in names})
    for name in names:
        assert_array_equal(variables[name], model.head.detach())
        rows = croton.report("inspect", "w", f"--key={name}")["first_rows"]
        assert rows == model.head.tolist()


def test_8_bit_floats_spoil_no_other_tensor(croton):
    codes = torch.arange(256, dtype=torch.uint8)
    small = {"a": codes.clone().view(torch.float8_e4m3fn), "b": codes.view(torch.float8_e5m2)}
    save_file({**small, "w": torch.arange(3.0)}, croton.folder / "w")
    assert croton.report("inspect", "w", "--key=w")["first_rows"] == [0, 1, 2]
    assert "F8_E4M3" in refusal(croton, 'file = "w", key = "a"')
    variables = start_from(croton, '{ file = "w", skip = ["w"] }', a=[256], b=[256])
    for name, tensor in small.items():
        assert_array_equal(variables[name], tensor.float())
