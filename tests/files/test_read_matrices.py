import contextlib
import gzip
import io

import numpy as np
import pytest
import scipy.io
import scipy.sparse

import gcnkern

GENERAL = np.array([[0, 2, 0, 0, 0, 1], [3, 0, 0, 0, 0, 0], [0, 0, 0, 0, 0, 0], [0, 4, 0, 5, 0, 0]])
LOWER = np.array([[0, 0, 0, 0], [0.5, 0, 0, 0], [0, 2, 0, 0], [-3, 7, 0.1, 0]])
MATRICES = {
    "general": GENERAL,
    "symmetric": LOWER + LOWER.T + np.diag([1, 0, 2, 0]),
    "skew-symmetric": LOWER - LOWER.T,
}
CSR = {"format": "csr", "shape": [2, 3], "data": [1.0, 2.0], "indices": [0, 2], "indptr": [0, 1, 2]}


def dense(path, **options):
    return gcnkern.read_graph(path, **options).to_scipy().toarray()


@pytest.mark.parametrize("symmetry", MATRICES)
@pytest.mark.parametrize("form", [np.array, scipy.sparse.coo_matrix])
def test_matrix_market_as_scipy_writes_it(tmp_path, form, symmetry):
    written = io.BytesIO()
    scipy.io.mmwrite(written, form(MATRICES[symmetry]), comment="a\nb", symmetry=symmetry)
    text = written.getvalue()
    for content in (text, gzip.compress(text), b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n")):
        (tmp_path / "any name").write_bytes(content)
        np.testing.assert_array_equal(dense(tmp_path / "any name"), MATRICES[symmetry])


@pytest.mark.parametrize(
    ("text", "expected", "kind"),
    [
        ("coordinate pattern symmetric\n2 2 2\n2 1\n2 2", [[0, 1], [1, 1]], "3, unweighted"),
        ("coordinate real general\n1 2 2\n1 2 0,5\n1 2 1", [[0, 1.5]], "2, weighted"),
        ("Coordinate Real General\n1 2 0\n", [[0, 0]], "0, weighted"),
    ],
)
def test_matrix_market_forms(tmp_path, text, expected, kind):
    path = tmp_path / "a.mtx"
    path.write_text(f"%%MatrixMarket matrix {text}")
    assert dense(path).tolist() == expected
    assert f"edges={kind}" in repr(gcnkern.read_graph(path))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("coordinate complex hermitian\n1 1 1\n1 1 1 0", "complex"),
        ("coordinate real\n1 1 0", "real' is not of the form"),
        ("coordinate real upper\n1 1 0", "upper' is not of the form"),
        ("array pattern general\n1 1\n1", "is not of the form"),
        ("coordinate real general\n", "size is missing"),
        ("coordinate real general\n2 2\n", "line 2 .*rows columns entries"),
        ("coordinate real general\n3000000000 1 0\n", "3000000000"),
        ("coordinate real general\n2 2 2\n1 1 1", "promises 2 entries, but 1"),
        ("array real general\n1 1\n1\n2", "promises 1 entries, but 2"),
        ("coordinate real general\n2 2 1\n0 1 1", "line 3 .*rows count from 1 to 2"),
        ("coordinate real general\n2 2 1\n1 3 1", "line 3 .*columns from 1 to 2"),
        ("coordinate real general\n2 2 1\n1 1 1.5D+03", r"line 3 .*'1\.5D\+03'"),
        ("coordinate pattern general\n2 2 1\n1 1 7", "line 3 .*expected 2 cells"),
        ("coordinate real symmetric\n2 3 0", "square"),
        ("coordinate real symmetric\n2 2 2\n2 1 1\n1 2 1", "line 3 .*one triangle"),
        ("coordinate real skew-symmetric\n2 2 1\n1 1 1", "zero diagonal"),
    ],
)
def test_matrix_market_refusals(tmp_path, text, message):
    (tmp_path / "a.mtx").write_text(f"%%MatrixMarket matrix {text}")
    with pytest.raises(ValueError, match=message):
        dense(tmp_path / "a.mtx")


def test_a_matrix_is_never_taken_for_an_edge_list(tmp_path):
    (tmp_path / "a.mtx").write_text("2 2 1\n1 2 1\n")
    with pytest.raises(ValueError, match="MatrixMarket .* is missing"):
        dense(tmp_path / "a.mtx")
    (tmp_path / "a.mtx").write_text("%%MatrixMarket matrix array real general\n1 1\n1\n")
    np.savez(tmp_path / "a.npz", **CSR)
    for name in ("a.mtx", "a.npz"):
        with pytest.raises(ValueError, match="relabel applies to lists of edges"):
            dense(tmp_path / name, relabel=True)


@pytest.mark.parametrize("form", ["csr", "csc", "coo", "bsr", "dia"])
@pytest.mark.parametrize("dtype", [bool, np.uint8, np.float32, np.float64])
def test_scipy_npz(tmp_path, form, dtype):
    matrix = scipy.sparse.csr_array(GENERAL.astype(dtype))
    stored = matrix.tobsr((2, 3)) if form == "bsr" else matrix.asformat(form)
    scipy.sparse.save_npz(tmp_path / "a.npz", stored)
    np.testing.assert_array_equal(dense(tmp_path / "a.npz"), GENERAL.astype(dtype))


def test_edge_index_npz(tmp_path):
    path = tmp_path / "a.npz"
    np.savez(path, edge_index=[[0], [2]], edge_weight=[0.1], num_nodes=4, unread=[{}])
    assert dense(path).tolist() == [[0] * 4, [0] * 4, [0.1, 0, 0, 0], [0] * 4]
    np.savez(path, edge_index=np.array([[2**64 - 1], [2**64 - 2]], np.uint64))
    assert dense(path, relabel=True).tolist() == [[0, 1], [0, 0]]
    np.savez(path, edge_index=np.empty((2, 0), int), num_nodes=2)
    assert dense(path).tolist() == [[0, 0], [0, 0]]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        (CSR | {"indices": [0, 10**9]}, "indices holds 1000000000"),
        (CSR | {"indices": [0, -1]}, "indices holds -1"),
        (CSR | {"indices": [0, 1.5]}, "indices must hold integers"),
        (CSR | {"indptr": [0, 10**9, 2]}, "indptr must rise"),
        (CSR | {"indptr": [0, 1, 1]}, "indptr must rise"),
        (CSR | {"indptr": [-5, 1, 2]}, "start with 0"),
        (CSR | {"indptr": [0, 9, 0], "indices": np.zeros(0, int), "data": []}, "indptr must rise"),
        (CSR | {"shape": [3, 2], "indptr": [0, 1, 2, 2]}, "exceeds"),
        (CSR | {"indptr": [0, 2]}, "index pointer size"),
        (CSR | {"format": "csc", "shape": [2, 2]}, "indices holds 2"),
        (CSR | {"format": "bsr", "data": np.ones((2, 1, 2))}, "exceeds"),
        (CSR | {"format": "coo", "row": [0, 2**32], "col": [0, 0]}, "row holds 4294967296"),
        (CSR | {"format": "coo", "row": 0, "col": [0, 1]}, "must match"),
        (CSR | {"format": "coo"}, "row is missing"),
        (CSR | {"format": "dia", "offsets": [2**32]}, "offsets holds"),
        (CSR | {"format": "lil"}, "'lil'"),
        (CSR | {"data": [1.0]}, "same size"),
        (CSR | {"data": [1j, 2]}, "data must hold real numbers"),
        (CSR | {"data": [1, np.nan]}, r"data\[1\] is nan"),
        (CSR | {"shape": [2]}, "pair of sizes"),
        ({"x": [1]}, r"holds \['x'\]"),
        ({"edge_index": [[0, 1], [1, 2], [2, 0]]}, r"got \[3, 2\]"),
        ({"edge_index": [[0.5], [1]]}, "must hold integers"),
        ({"edge_index": [[0], [2]], "num_nodes": 2}, "edge_index holds 2"),
        ({"edge_index": [[0], [2]], "num_nodes": [3, 3]}, "num_nodes must be one number"),
        ({"edge_index": [[0], [999]]}, "relabel"),
        ({"edge_index": [[0], [1]], "edge_weight": [1, 2]}, "edge_weight must have shape"),
        ({"edge_index": [[0], [1]], "weights": [1]}, "rename"),
    ],
)
def test_npz_refusals(tmp_path, arrays, message):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(ValueError, match=message):
        dense(tmp_path / "a.npz")


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize("name", ["edge_index", "data", "shape"])
def test_pickled_arrays_are_not_loaded(tmp_path, name):
    np.savez(tmp_path / "a.npz", **CSR | {name: np.array(Trap(tmp_path / "sprung"))})
    with pytest.raises(ValueError, match="pickle"):
        dense(tmp_path / "a.npz")
    assert not (tmp_path / "sprung").exists()


def test_a_damaged_npz_is_read_right_or_refused(tmp_path):
    path = tmp_path / "a.npz"
    np.savez_compressed(path, **CSR)
    content, expected = path.read_bytes(), dense(path)
    for place in range(0, len(content), 3):
        path.write_bytes(content[:place] + bytes([content[place] ^ 0x55]) + content[place + 1 :])
        with contextlib.suppress(ValueError):
            np.testing.assert_array_equal(dense(path), expected)
