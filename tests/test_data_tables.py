"""CSV files."""

import csv
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from zoracle.client.data import DataOptions, as_rows
from zoracle.core.description import Description, Input
from zoracle.protos import errors

PLANTS = Path(__file__).parent / "samples" / "plants.csv"
CLEAN = PLANTS.read_text()
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")
LINES = CLEAN.splitlines()


def read(path, shape=(4,), count=3, **options):
    model = Description("m", "v", (Input("in", "float32", shape),), (count or 1,), count, ("mse",))
    rows = as_rows(path, model, DataOptions(**options))
    inputs, targets = rows.take(torch.arange(len(rows)))
    return inputs["in"].tolist(), None if targets is None else targets.tolist()


@pytest.fixture
def write(tmp_path):
    def write(text, encoding="utf-8", name="data.csv"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return tmp_path / name

    return write


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        CLEAN.replace("\n", ",,\n,,,,\n\n"),
        CLEAN.replace("-", "−").replace("1234.5", '"1,234.5"').replace("15000", "1.5E+04"),
        SEMICOLONS,
        "sep=;\n" + SEMICOLONS.replace("1234,5", "1.234,5").replace("15000", "15\u00a0000"),
        "Plants, by the river;;;;\nSaved:;1 May\n\n" + SEMICOLONS,
        "# made by a script\n" + CLEAN + CLEAN.splitlines()[0],
        "\n".join(LINES[1:]),
        "\n".join(f"{i - 1 if i else ''},{line}" for i, line in enumerate(LINES)),
        "\n".join(f"{i or 'ID'},{line}" for i, line in enumerate(LINES)),
        "\n".join([",0,1,2,3,label", *(f"{i},{line}" for i, line in enumerate(LINES[1:]))]),
        "\n".join(",".join(np.roll(line.split(","), 1)) for line in LINES),
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(write, text):
    expected = np.loadtxt(PLANTS, np.float32, delimiter=",", skiprows=1, usecols=range(4))
    assert read(write(text)) == (expected.tolist(), [0, 2, 1, 0, 1, 2])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("4.9", "n/a", "line 3, column 'height' holds 'n/a'"),
        ("4.9", "", "line 3, column 'height' holds ''"),
        ("4.9", "4_9", "line 3, column 'height' holds '4_9'"),
        ("4.9", "4,9", "line 3 has 6 cells"),
        ("4.9", '"4,9"', "line 3, column 'height' holds '4,9'"),
        ("4.9", "nan", "line 3: input 'in' holds nan"),
        ("4.9", "1e50", r"line 3: input 'in' holds 1e\+50"),
        ("4.9,", "", "line 3 has 4 cells"),
        ("11,moss", '11,"moss', "line 3 is not CSV"),
        ("11,moss", "11,", "line 3, column 'species' holds ''"),
        ("11,moss", "11,Moss", "line 3 has the class 'Moss'"),
        ("15000", '"15,000"', "line 4, column 'mass' holds '15,000'.*--decimal"),
        (LINES[0], "5.1,,,,fern", "line 1"),
        (CLEAN, LINES[0], "no rows"),
        (CLEAN, "", "no rows"),
    ],
)
def test_a_bad_cell_is_named(write, old, new, message):
    with pytest.raises(errors.InvalidArgument, match=f"data.csv.*{message}"):
        read(write(CLEAN.replace(old, new)))


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("a,b,c\n1,2,0\n0,1,2", {"label": "a"}, ([[2, 0], [1, 2]], [1, 0])),
        ("1,2,0\n0,1,2", {"label": "3"}, ([[1, 2], [0, 1]], [0, 2])),
        ("x,y,kind\n1,2,0", {"label": "kind"}, ([[1, 2]], [0])),
        ("a,b,c,label\n1,2,3,0", {"features": "c, a"}, ([[3, 1]], [0])),
        ("a;b;label\n1.500;2;0", {"decimal": ","}, ([[1500, 2]], [0])),
        ("a;b;label\n1.500;2;0", {"decimal": "."}, ([[1.5, 2]], [0])),
        ("0,1\n5,6", {"header": True}, ([[5, 6]], None)),
        ("0,1\n5,6", {"header": False}, ([[0, 1], [5, 6]], None)),
        ("a,b,label\n1,2,ivy", {"classes": "fern,moss,ivy"}, ([[1, 2]], [2])),
        ("a,b,label\n1,2,3", {"classes": "1,2,3"}, ([[1, 2]], [2])),
        ("é,b,label\n1,2,1.0", {"encoding": "cp1252"}, ([[1, 2]], [1])),
    ],
)
def test_what_is_ambiguous_names_the_option_that_settles_it(write, text, options, expected):
    path = write(text, "cp1252")
    with pytest.raises(errors.InvalidArgument, match=f"--{next(iter(options))}"):
        read(path, (2,))
    assert read(path, (2,), **options) == expected


def test_a_row_of_totals_is_not_data(write):
    with pytest.raises(errors.BadFile, match="line 4 starts with 'Total'"):
        read(write("id,a,target\n1,2,3\n2,4,5\nTotal,6,8"), (1,), 0)


def test_joined_files_must_agree_on_their_columns(write):
    paths = [write("a,b,y\n1,2,0", name="1.csv"), write("b,a,y\n4,3,1", name="2.csv")]
    with pytest.raises(errors.InvalidArgument, match="--features"):
        read(paths, (2,))
    assert read(paths, (2,), features="a,b") == ([[1, 2], [3, 4]], [0, 1])


def test_columns_feed_inputs_of_the_same_name(write):
    model = Description("m", "v", (Input("age", "int64", (1,)), Input("mass", "float32", (1,))), (1,), 0, ("mse",))
    inputs, targets = as_rows(write("mass,target,age\n1.5,0.25,7"), model).take(torch.tensor([0]))
    assert (inputs["age"].tolist(), inputs["mass"].tolist(), targets.tolist()) == ([[7]], [[1.5]], [[0.25]])


def test_pixels_in_many_chunks(tmp_path):
    table = np.random.default_rng(0).integers(0, 256, (2500, 65))
    table[:, 0] %= 3
    np.savetxt(tmp_path / "a.csv", table, "%d", ",", header="label," + ",".join(f"p{i}" for i in range(64)))
    with pytest.raises(errors.InvalidArgument, match="--scale"):
        read(tmp_path / "a.csv", (1, 8, 8))
    x, y = read(tmp_path / "a.csv", (1, 8, 8), scale=255)
    np.testing.assert_allclose(x, table[:, 1:].reshape(-1, 1, 8, 8) / 255, atol=1e-7)
    assert y == table[:, 0].tolist()


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.tuples(*[st.integers(-(10**6), 10**6).map(lambda n: n / 8)] * 3), min_size=1, max_size=5),
    st.sampled_from(",;\t|"),
    st.sampled_from(".,"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_any_dialect_gives_the_numbers_that_were_written(tmp_path_factory, table, delimiter, decimal, quoting):
    table = [*table, (0.5, 0, 0)]  # settles the decimal mark
    path = tmp_path_factory.getbasetemp() / "dialect.csv"
    with path.open("w", newline="") as file:
        cells = [[str(value).replace(".", decimal) for value in row] for row in table]
        csv.writer(file, delimiter=delimiter, quoting=quoting).writerows([["a", "b", "target"], *cells])
    assert read(path, (2,), 0) == ([list(row[:2]) for row in table], [[row[2]] for row in table])
