"""The rivals' products and Chebyshev loops, each in its fastest form."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from bench import mkl
from bench.case import Call
from bench.graphs import EdgeList

Product = Callable[[Tensor], Tensor]


def adjacency(edges: EdgeList) -> scipy.sparse.csr_array:
    senders, receivers = edges.edge_index.cpu().numpy()
    shape = edges.num_nodes, edges.num_nodes
    return scipy.sparse.csr_array((np.ones(len(senders)), (receivers, senders)), shape)


def torch_csr(matrix: Any, device: torch.device) -> Tensor:
    """float32 with sorted int32 indices and no stored zeros."""
    matrix = matrix.sorted_indices()
    matrix.eliminate_zeros()
    offsets, columns = torch.tensor(matrix.indptr).int(), torch.tensor(matrix.indices).int()
    values = torch.tensor(matrix.data, dtype=torch.float32)
    return torch.sparse_csr_tensor(offsets, columns, values, matrix.shape).to(device)


def products(matrix: Any, device: torch.device) -> dict[str, Product]:
    csr = torch_csr(matrix, device)
    offsets, columns, values = csr.crow_indices(), csr.col_indices(), csr.values()
    found: dict[str, Product] = {
        "torch CSR": lambda x: torch.mm(csr, x),
        "embedding_bag": lambda x: torch.nn.functional.embedding_bag(
            columns, x, offsets, mode="sum", per_sample_weights=values, include_last_offset=True
        ),
    }
    if device.type == "cpu":
        single = scipy.sparse.csr_array(
            (values.numpy(), columns.numpy(), offsets.numpy()), csr.shape
        )
        found["mm reduce"] = lambda x: torch.sparse.mm(csr, x, "sum")
        found["SciPy"] = lambda x: torch.from_numpy(single @ x.numpy())
        if mkl.library():
            found["MKL inspected"] = mkl.Product(csr)
    return found


def filter_loops(operator: Any, x: Tensor, coefficients: Sequence[float]) -> dict[str, Call]:
    """The factor 2 is folded into the matrix, and no step allocates more than it must."""
    doubled = torch_csr(2 * operator, x.device)

    def run(product: Product, in_place: Callable[[Tensor, Tensor], Tensor] | None = None) -> Tensor:
        previous, current = x, product(x).mul_(0.5)
        total = (coefficients[0] * x).add_(current, alpha=coefficients[1])
        for coefficient in coefficients[2:]:
            if in_place and previous is not x:
                following = in_place(previous, current)
            else:
                following = product(current).sub_(previous)
            previous, current = current, following
            total.add_(current, alpha=coefficient)
        return total

    plain = products(2 * operator, x.device)
    loops: dict[str, Call] = {name: partial(run, product) for name, product in plain.items()}
    if isinstance(inspected := plain.get("MKL inspected"), mkl.Product):
        loops["MKL inspected"] = partial(run, inspected, partial(inspected.into, beta=-1))
    loops["addmm in place"] = partial(
        run, plain["torch CSR"], lambda y, x: torch.addmm(y, doubled, x, beta=-1, out=y)
    )
    return loops


def basis_loops(operator: Any, x: Tensor, terms: int) -> dict[str, Call]:
    """`x` is [batch, nodes, width]. The batch joins the width, and the result is left a view."""
    doubled = torch_csr(2 * operator, x.device)
    batch, nodes, width = x.shape

    def run(product: Product, in_place: bool = False) -> Tensor:
        result = x.new_empty((terms, nodes, batch, width))
        result[0] = x.transpose(0, 1)
        stack = result.flatten(2)
        torch.mul(product(stack[0]), 0.5, out=stack[1])
        for k in range(2, terms):
            if in_place:
                torch.addmm(stack[k - 2], doubled, stack[k - 1], beta=-1, out=stack[k])
            else:
                torch.sub(product(stack[k - 1]), stack[k - 2], out=stack[k])
        return result.transpose(1, 2)

    plain = products(2 * operator, x.device)
    loops: dict[str, Call] = {name: partial(run, product) for name, product in plain.items()}
    return {**loops, "addmm in place": partial(run, plain["torch CSR"], in_place=True)}
