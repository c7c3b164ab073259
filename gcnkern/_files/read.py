"""Opens a graph file and hands it to the reader for its format."""

import gzip
import io
import os
import re
import tokenize
import zipfile
import zlib
from pathlib import Path
from typing import Any, overload

import numpy as np

from gcnkern._files import npz
from gcnkern._files.edge_list import read_edge_list
from gcnkern._files.entries import Entries
from gcnkern._files.header import Columns
from gcnkern._files.matrix_market import BANNER, read_matrix_market
from gcnkern._files.metis import read_metis
from gcnkern._graph.graph import Graph

_Path = str | os.PathLike[str]
# What gzip, zipfile and NumPy's header parser raise.
_DAMAGE = EOFError, OSError, RuntimeError, zipfile.BadZipFile, zlib.error, tokenize.TokenError
_OTHER_FORMATS = {
    rb"\x80[\x02-\x05]": "a pickle, which can run code",
    rb"\x93NUMPY": "a .npy array; save it with numpy.savez(path, edge_index=...)",
    rb"BZh\d|\xfd7zXZ|(?s:.{257})ustar": "a bzip2, xz or tar archive; unpack it first",
    rb"PAR1\x15|\x89HDF|MATLAB \d\.\d|\xd0\xcf\x11": "Parquet, HDF5, MATLAB or Excel",
    rb"\W*<(\?xml|graphml|gexf|!DOCTYPE|html)|\s*[\[{]\s*[\[{\"]": "GraphML, XML, HTML or JSON",
    rb"(?ims).*^(\*vertices |(strict )?(di)?graph\b[\w\s\"]*[\[{]\s)": "Pajek, GML or DOT",
    rb"(?ms)(ply|OFF)\r?$|.*^v( +-?[\d.e-]+){3}\s": "an OBJ, PLY or OFF mesh",
}


@overload
def read_graph(path: _Path, *, columns: Columns | None = ..., relabel: bool = ...) -> Graph: ...
@overload
def read_graph(
    path: _Path, *, columns: Any = ..., relabel: bool = ..., return_ids: bool
) -> Any: ...
def read_graph(
    path: _Path, *, columns: Columns | None = None, relabel: bool = False, return_ids: bool = False
) -> Any:
    """Reads an edge list, a Matrix Market or METIS file, or a `.npz`, gzipped or not.

    A matrix is read as stored, so its rows receive. `columns` gives an edge list's sender,
    receiver and perhaps weight, by name or by position from 0. Ids are kept as written, unless
    `relabel` numbers them, or names, from 0 in ascending order. `return_ids` gives the graph and
    an array of each node's id or name. A malformed or ambiguous file raises a ValueError.
    """
    entries = read_entries(path, columns, relabel)
    return (entries.to_graph(), entries.ids) if return_ids else entries.to_graph()


def read_entries(path: _Path, columns: Columns | None, relabel: bool) -> Entries:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a string or a path, got {type(path).__name__}")
    suffix = Path(Path(path).name.lower().removesuffix(".gz")).suffix
    with open(path, "rb") as file:
        try:
            stream = file if file.seekable() else io.BufferedReader(io.BytesIO(file.read()))
            return _parse(stream, suffix, columns or (), relabel)
        except _DAMAGE as error:
            raise ValueError(f"{path}: the file is damaged or cut short ({error})") from None
        except UnicodeDecodeError as error:
            raise ValueError(f"{path}: not UTF-8 text ({error.reason}); save it as UTF-8") from None
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None


def _parse(file: Any, suffix: str, columns: Columns, relabel: bool) -> Entries:
    if file.peek().startswith(b"\x1f\x8b"):
        packed, file = file, gzip.open(file)  # noqa: SIM115
        while packed.tell() < 2**21 and file.read(2**20):  # a trial, which keeps nothing
            npz.check_unpacked(file.tell(), packed.tell(), "the file")
        file.seek(0)
    if (start := file.peek(4096)[:4096]).startswith((b"PK\x03\x04", b"PK\x05\x06")):
        with np.load(file, allow_pickle=False) as archive:
            if "edge_index" in archive:
                return _as_stored(npz.read_edge_index(archive, relabel), columns, relabel=False)
            return _as_stored(npz.read_matrix(archive), columns, relabel)
    for description in (text for mark, text in _OTHER_FORMATS.items() if re.match(mark, start)):
        raise ValueError(f"read_graph does not read this format: {description}")
    with io.TextIOWrapper(file, "utf-8-sig") as text:
        if BANNER.search(text.read(4096)) or suffix == ".mtx":
            return _as_stored(read_matrix_market(text), columns, relabel)
        if suffix in (".graph", ".metis") and (entries := read_metis(text)):
            return _as_stored(entries, columns, relabel)
        return read_edge_list(text, suffix, columns, relabel)


def _as_stored(entries: Entries, columns: Columns, relabel: bool) -> Entries:
    if columns or relabel:
        option = "columns" if columns else "relabel"
        raise ValueError(f"{option} applies to lists of edges, but this file is read as stored")
    return entries
