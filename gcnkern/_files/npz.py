"""NumPy archives that hold an `edge_index`, or the arrays of a SciPy matrix."""

import math
from typing import Any

import numpy as np
import scipy.sparse
from numpy.lib.format import read_array_header_1_0, read_array_header_2_0, read_magic

from gcnkern._files.entries import Entries, number_nodes, stated_ids


def check_unpacked(size: int, packed: int, what: str) -> None:
    if size > max(2**27, 300 * packed):
        raise ValueError(f"{what} unpacks beyond the limit; if it is sound, save it uncompressed")


def _array(archive: Any, name: str, kinds: str = "iu", span: tuple[int, ...] = ()) -> np.ndarray:
    if f"{name}.npy" not in archive.zip.namelist():
        raise ValueError(f"the array {name} is missing; the archive holds {archive.files!r:.200}")
    with archive.zip.open(f"{name}.npy") as member:
        read_header = read_array_header_1_0 if read_magic(member)[0] == 1 else read_array_header_2_0
        shape, _, dtype = read_header(member)
    check_unpacked(math.prod(shape) * dtype.itemsize, archive.zip.start_dir, f"{name} {shape}")
    array = np.atleast_1d(archive[name])
    if dtype.kind not in kinds:
        raise ValueError(f"{name} must hold {'real numbers' if 'f' in kinds else 'integers'}")
    for bad in np.flatnonzero(~np.isfinite(array)) if dtype.kind == "f" else ():
        raise ValueError(f"{name}[{bad}] is {array.flat[bad]}, and weights must be finite")
    for index in (int(array.min()), int(array.max())) if array.size and span else ():
        if not span[0] <= index < span[1]:
            raise ValueError(f"{name} holds {index}, which is not in {span[0]} to {span[1] - 1}")
    return array


def read_edge_index(archive: Any, relabel: bool) -> Entries:
    stated = _array(archive, "num_nodes") if "num_nodes" in archive else None
    if stated is not None and (stated.size != 1 or stated.item() < 0):
        raise ValueError(f"num_nodes must be one number, not negative, got {stated}")
    span = () if relabel or stated is None else (0, stated.item())
    ends = _array(archive, "edge_index", span=span)
    if ends.ndim != 2 or len(ends) != 2:
        raise ValueError(f"edge_index must have shape [2, edges], got {list(ends.shape)}")
    edges, weights = ends.shape[1], None
    if "edge_weight" in archive:
        weights = _array(archive, "edge_weight", "biuf")
        if weights.shape not in ((edges,), (edges, 1)):
            raise ValueError(f"edge_weight must have shape [{edges}], got {list(weights.shape)}")
        weights = weights.reshape(edges)
    elif names := {"weight", "weights", "edge_weights"}.intersection(archive.files):
        raise ValueError(f"rename the array {min(names)} to edge_weight if it weighs the edges")
    if span:
        ids = stated_ids((span[1], span[1]), edges, first=0)
    else:
        ends, ids = number_nodes(ends, relabel)
    senders, receivers = ends.astype(np.int32, copy=False)
    return Entries(receivers, senders, weights, (len(ids), len(ids)), ids)


def read_matrix(archive: Any) -> Entries:
    """SciPy casts indices without looking, and its conversions write wherever they point."""
    prefix = "adj_" if "adj_indptr" in archive else ""
    if not prefix and "format" not in archive:
        raise ValueError(
            "read_graph does not read this format: a zip with no edge_index or SciPy matrix, such"
            f" as a workbook or a file from torch.save; it holds {archive.files!r:.200}"
        )
    form = "csr" if prefix else _array(archive, "format", "SUiu").astype(str).item()
    shape, data = _array(archive, f"{prefix}shape"), _array(archive, f"{prefix}data", "biuf")
    if shape.shape != (2,) or shape.min() < 0 or (form == "bsr" and 0 in data.shape[1:]):
        raise ValueError(f"shape must be a pair of sizes, got {shape}, with data of {data.shape}")
    sizes, size = tuple(shape.tolist()), int(shape.max())
    ids = stated_ids(sizes, data.size, first=0)
    parts: Any
    if form == "dia":
        parts = data, _array(archive, "offsets", span=(-size, size + 1))
    elif form == "coo":
        names = ["coords"] if "coords" in archive else ["row", "col"]
        parts = data, tuple(np.vstack([_array(archive, name, span=(0, size)) for name in names]))
    elif form in ("csr", "csc", "bsr"):
        indices = _array(archive, f"{prefix}indices", span=(0, size))
        offsets = _array(archive, f"{prefix}indptr")
        if offsets[-1:].tolist() != [indices.size] or (offsets[1:] < offsets[:-1]).any():
            raise ValueError(f"indptr must rise to the {indices.size} entries, got {offsets}")
        parts = data, indices, offsets
    else:
        raise ValueError(f"format must be csr, csc, bsr, coo or dia, got {form[:20]!r}")
    matrix = getattr(scipy.sparse, f"{form}_array")(parts, shape=sizes).tocoo()
    return Entries(matrix.row, matrix.col, matrix.data, sizes, ids)
