"""What changes below the rows that decide the layout, and files that claim too much."""

import gzip
import io
import os
import threading
import tracemalloc
import zipfile

import numpy as np
import pytest
from file_cases import edges

import gcnkern
from gcnkern._files import table

ROWS = 20_000  # several blocks


@pytest.fixture
def split_rows(monkeypatch):
    split, calls = table.csv.reader, []
    monkeypatch.setattr(table.csv, "reader", lambda *a, **k: calls.append(1) or split(*a, **k))
    return calls


@pytest.mark.parametrize(
    ("header", "row", "last"),
    [
        ("", "0 1 1", "2 3 2,5"),
        ("", "0;1;1", "2;3;2.5"),
        ("", "0;1;1,0", "2;3;2,5;;"),
        ("", "0,1,1", "2e+00,3.0,2.5"),
        ("", "0\t1\t1", "2 3 2.5"),
        ("", "0,1,1", '# a "remark\n,,\n  \n2,3,2.5'),
        ("% asym\n", "0 1 1", "2 3 2.5 1082040961"),
        ("a,b,weight,note\n", "0,1,1,x", '2,3,2.5,"one\n4,5,6,two"'),
    ],
)
def test_a_late_spelling_is_read(read, header, row, last):
    assert edges(read(header + f"{row}\n" * ROWS + last)) == [(0, 1, ROWS), (2, 3, 2.5)]


@pytest.mark.parametrize(
    ("row", "last", "message"),
    [
        ("0 1 1", "2 3.5 1", "not an integer id"),
        ("0.0 1.0 1", "2.0 3.5 1", "not an integer id"),
        ("0.0 1.0 1", "1.23457E+11 3 1", "rounded"),
        ("0 1 1", "2 3 inf", "finite"),
        ("0 1 1", "2 3", "found 2"),
        ("0,1,1,,,", "2,3,4,5,6,", "found 5"),
        ("0,1,1", "#N/A,3,1", "'#N/A'"),
        ("0,1,1", '2,3,1,"open\n4,5,1,x', "quotes"),
        ("0;1;1", "2;3;1.000", "ambiguous"),
        ("0;1;0.5", "2;3;0,5", "one decimal mark"),
    ],
)
def test_a_late_fault_names_its_line(read, row, last, message):
    delimiter = row.lstrip("0.")[0]
    header = delimiter.join(["source", "target", "weight", "note\n"])
    with pytest.raises(ValueError, match=f"line {ROWS + 2} .*{message}"):
        read(header.replace(" note", "") + f"{row}\n" * ROWS + last)


@pytest.mark.parametrize(
    ("header", "row", "footer"),
    [
        ("% sym\n", "1 2", ""),
        ("# a\n# FromNodeId\tToNodeId\n", "1\t2", "# the end\n"),
        ("a;b;weight;\n", "1;2;0,5;", ";;;\n"),
        ("", "1;2;3", ""),
        ('"a","b","note"\n', '"1","2","é, ü"', "\n"),
        ("", "1.000000000000000000e+00 2.000000000000000000e+00", ""),
        ("", "1 2 {'weight': 0.5}", ""),
        ("", "ant,bee", ""),
        (f"%%MatrixMarket matrix coordinate real general\n2 2 {ROWS}\n", "1 2 0.5", ""),
    ],
)
def test_a_usual_body_is_left_to_numpy(read, split_rows, header, row, footer):
    graph = read(header + f"{row}\n" * ROWS + footer, relabel="ant" in row)
    assert graph.to_scipy().nnz > 0 and 0 < len(split_rows) < ROWS / 20


def test_a_late_fault_is_found_without_splitting_every_row(read, split_rows):
    with pytest.raises(ValueError, match=f"line {10 * ROWS + 2} .*found 1"):
        read("# cut short\n" + "1000 2000\n" * 10 * ROWS + "10")
    assert len(split_rows) < ROWS


@pytest.mark.parametrize(
    "cell", ["1" * 100_000 + "x", "1" * 10**6, "{" * 10**6, '"' * 999_999], ids=len
)
def test_a_long_cell_is_refused_in_a_short_message(read, cell):
    for text in (f"0 1 {cell}\n", f"0 1 2\n0 1 {cell}\n", f"0 1 {{}}\n0 1 {{'weight': {cell}}}"):
        with pytest.raises(ValueError, match="line [12]") as error:
            read(text)
        assert len(str(error.value)) < 500


def test_gzip_in_many_members(read):
    content = gzip.compress(b"") + gzip.compress(b"0 1\n") * 50_000
    assert edges(read(content)) == [(0, 1, 50_000)]


def test_a_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=[gzip.compress(b"0 1\n")], daemon=True).start()
    assert edges(gcnkern.read_graph(pipe)) == [(0, 1, 1)]


def npz(**arrays):
    np.savez_compressed(file := io.BytesIO(), **arrays)
    return file.getvalue()


def false_shape(name, shape, **arrays):
    file = io.BytesIO(npz(**arrays))
    with zipfile.ZipFile(file, "a") as archive, archive.open(f"{name}.npy", "w") as member:
        header = {"descr": "<i8", "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(member, header)
    return file.getvalue()


HUGE = 4 * 10**8
CLAIMS = {
    "a.mtx": lambda: f"%%MatrixMarket matrix coordinate pattern general\n{HUGE} {HUGE} 1\n1 2\n",
    "wide.mtx": lambda: f"%%MatrixMarket matrix array real general\n0 {HUGE}\n",
    "a.graph": lambda: f"{HUGE} 1\n2\n1\n",
    "ids.txt": lambda: f"0 {HUGE}\n",
    "nodes.npz": lambda: npz(edge_index=[[0], [1]], num_nodes=HUGE),
    "coo.npz": lambda: npz(format="coo", shape=[HUGE, 2], data=[1], row=[0], col=[1]),
    "index.npz": lambda: false_shape("edge_index", (2, 10**12)),
    "weight.npz": lambda: false_shape("edge_weight", (HUGE,), edge_index=[[0], [1]]),
    "edges.gz": lambda: gzip.compress(b"0 1\n" * 2**20) * 256,
    "zeros.gz": lambda: gzip.compress(b"0 1\n1 2\n") + gzip.compress(bytes(2**22)) * 256,
}


@pytest.mark.parametrize("name", CLAIMS)
def test_a_huge_claim_is_refused_before_memory_is_spent(read, name):
    content = CLAIMS[name]()
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="limit|1%"):
            read(content, name)
        assert tracemalloc.get_traced_memory()[1] < 10**7
    finally:
        tracemalloc.stop()


def test_a_false_shape_below_the_limit(read):
    with pytest.raises(ValueError, match="expected 16000 bytes"):
        read(false_shape("edge_index", (2, 1000)))


def test_many_isolated_nodes_are_no_false_claim(read):
    assert read(npz(edge_index=[[0], [1]], num_nodes=10**6)).shape == (10**6, 10**6)
