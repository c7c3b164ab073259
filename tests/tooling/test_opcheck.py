import pytest
import torch
from tooling_cases import make_edges

import gcnkern
from gcnkern._graph.formula import Formula

NODES, EDGES, WIDTH, TERMS = 6, 13, 3, 4
OPS = sorted(
    name.removeprefix("gcnkern::")
    for name in torch._C._dispatch_get_all_op_names()
    # Their results depend on the data, so tracers never see them.
    if name.startswith("gcnkern::") and name not in ("gcnkern::csr_prepare", "gcnkern::same_bits")
)


def samples(device):
    """Arguments for each op. Only the composite ones have gradients."""

    def fixed(*shape):
        return torch.rand(shape, dtype=torch.float64, device=device)

    def learnable(*shape):
        return fixed(*shape).requires_grad_()

    columns, rows = edge_index = make_edges(NODES, EDGES, device)
    pattern = gcnkern.Graph.from_edge_index(edge_index, num_nodes=NODES)._matrix.own.pattern
    csr = *pattern.by_row[:3], fixed(EDGES), fixed(NODES)
    operator = pattern.tensors(), learnable(EDGES), learnable(NODES), None, None
    x = 2, NODES, WIDTH
    stack, weight = torch.rand(TERMS, *x), torch.rand(5, TERMS * WIDTH)  # only on the CPU
    values, leaf = torch.ones(EDGES), torch.rand(NODES, WIDTH, requires_grad=True)
    narrow = *pattern.to("cpu").by_row[:3], values, torch.rand(NODES)
    weights = [torch.rand(WIDTH, WIDTH) for _ in range(TERMS)]
    no_diagonal = pattern.tensors(), learnable(EDGES), None, None, None
    _, winners = torch.ops.gcnkern.csr_extremum(*pattern.by_row, csr[3], fixed(*x), False, True)
    formula = Formula("sym", "replace", 0.0, True, "entry")
    return {
        "dropout": (learnable(*x), 0.3, True),
        "keyed_dropout": (torch.randn(x), torch.randn(x), torch.tensor([5]), 0.3, False),
        "keyed_dropout_": (torch.randn(x), torch.tensor([5]), 0.3),
        "dense_forward": (stack, weight, torch.rand(5), TERMS, 0),
        "dense_backward": (torch.rand(2, NODES, 5), stack, weight, TERMS, 0, True, True, False),
        "dense": (stack.clone().requires_grad_(), weight, torch.rand(5), TERMS, 0),
        "csr_convolve": (*narrow, stack[0, 0], weights, torch.rand(WIDTH), 0),
        "csr_convolve_backward": (*narrow, *stack[0], weights, 0, True, True, False),
        "convolve": (
            pattern.to("cpu").tensors(),
            values,
            None,
            values,
            values,
            leaf,
            weights,
            None,
            0,
        ),
        "csr_normalize": (pattern.tensors(), fixed(EDGES), True, True, *formula),
        "normalize": (pattern.tensors(), learnable(EDGES), True, *formula),
        "prepare_edges": (edge_index, edge_index.new_empty(NODES, NODES + 1, 0), "edge_index"),
        "csr_spmm": (*csr, fixed(*x), fixed(*x), fixed(*x), fixed(WIDTH), 2.0, 0.5, -1.0),
        "csr_sddmm": (*pattern.by_row, fixed(*x), fixed(*x)),
        "csr_extremum": (*pattern.by_row, fixed(EDGES), fixed(*x), True, True),
        "csr_winner_spmm": (*pattern.by_column, fixed(EDGES), winners, fixed(*x)),
        "csr_winner_sddmm": (*pattern.by_row, winners, fixed(*x), fixed(*x)),
        "extremum": (*no_diagonal, learnable(*x), False),
        "winner_derivative": (*no_diagonal, winners, learnable(*x), None),
        "csr_basis": (*csr, fixed(*x), TERMS, True),
        "csr_clenshaw": (*csr, fixed(TERMS, *x), fixed(WIDTH)),
        "csr_filter": (*csr, fixed(*x), fixed(TERMS)),
        "csr_adjoint": (*csr, fixed(*x), fixed(*x), fixed(TERMS, WIDTH), True),
        "csr_spmm_into": (*csr, fixed(*x), fixed(*x), None, fixed(*x), None, 2.0, 0.5, -1.0),
        "prepare": (rows, columns, NODES, NODES + 1, "edge_index"),
        "nonzero_degrees": (fixed(NODES),),
        "spmm": (
            *operator,
            learnable(*x),
            learnable(*x),
            learnable(*x),
            learnable(WIDTH),
            2.0,
            0.5,
            -1.0,
        ),
        "sddmm": (pattern.tensors(), learnable(*x), learnable(*x)),
        "basis": (*operator, learnable(*x), TERMS, True),
        "clenshaw": (*operator, learnable(TERMS, *x), learnable(WIDTH), False),
        "filter": (*operator, learnable(*x), learnable(TERMS)),
        "adjoint": (*operator, learnable(*x), learnable(*x), learnable(TERMS, WIDTH), True),
        "to_chebyshev": (learnable(TERMS, WIDTH), "jacobi", 0.5, 1.0),
    }


def test_every_op_has_a_sample():
    assert sorted(samples("cpu")) == OPS


@pytest.mark.parametrize("name", OPS)
def test_opcheck(name, device):
    results = torch.library.opcheck(getattr(torch.ops.gcnkern, name).default, samples(device)[name])
    assert set(results.values()) == {"SUCCESS"}
