"""Graphs with features and labels. A generated one stands in for any that GCNKERN_DATA lacks."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from bench import graphs

Arrays = dict[str, Any]


def _citations(nodes: int, degree: int, features: int, classes: int) -> Arrays:
    return graphs.power_law(nodes, degree)._asdict() | {
        "x": (torch.rand(nodes, features) < 0.02).float(),
        "y": torch.randint(classes, (nodes,)),
        "train_mask": torch.arange(nodes) < 20 * classes,
    }


def _chains(count: int) -> Arrays:
    starts = np.cumsum([0, *np.random.default_rng(0).integers(10, 50, count)])
    inner = np.setdiff1d(np.arange(starts[-1]), starts)
    return {
        "edge_index": np.hstack([[inner, inner - 1], [inner - 1, inner]]),
        "graph_ptr": starts,
        "node_label": torch.randint(37, (starts[-1],)),
        "y": torch.randint(2, (count,)),
    }


def _roads() -> Arrays:
    edges = graphs.power_law(207, 8)
    return edges._asdict() | {"edge_weight": torch.rand(edges.edge_index.shape[1])}


_STAND_INS: dict[str, Callable[[], Arrays]] = {
    "cora": partial(_citations, 2708, 4, 1433, 7),
    "pubmed": partial(_citations, 19_717, 5, 500, 3),
    "amazon_computers": lambda: graphs.power_law(13_752, 36)._asdict(),
    "mesh_bunny": lambda: graphs.grid(170)._asdict(),
    "metr_la": _roads,
    "tu_nci1": partial(_chains, 4110),
}


def describe(name: str) -> dict[str, Any]:
    is_real = graphs.data_file(name) is not None
    return {"graph": name if is_real else f"like {name}", "real": is_real}


def load(name: str, device: torch.device) -> dict[str, Tensor]:
    path = graphs.data_file(name)
    arrays = dict(np.load(path)) if path else _STAND_INS[name]()
    if "x_data" in arrays:
        parts = arrays["x_data"], arrays["x_indices"], arrays["x_indptr"]
        arrays["x"] = scipy.sparse.csr_array(parts, tuple(arrays["x_shape"])).toarray()
    tensors = {key: torch.as_tensor(value, device=device) for key, value in arrays.items()}
    return {key: t if t.is_floating_point() else t.long() for key, t in tensors.items()}
