"""A layer's arithmetic: the sum of T_k(A) x W_k over some orders k, plus a bias.

GCN has order 1 alone, and a Chebyshev layer the orders from 0 up. The two products commute, so the
sparse ones run at the narrower width. On the CPU one native call does all of it where it can.
"""

from typing import Any

import torch
from torch import Tensor

from gcnkern._backend import kernels
from gcnkern._backend.torch_internals import is_batched_gradient, is_tracing
from gcnkern._ops import dense, products, recurrences
from gcnkern._ops.define import Operation, or_blank
from gcnkern._ops.operator import Operator
from gcnkern._ops.renumbering import planned

# About as many multiplications in a sparse product as take the time of its Python.
_WORK_OF_A_CALL = 2**19
# A batch of narrower terms runs faster in parts, where one dense product takes them all.
_NARROWEST_BATCH = 16
# In a batch, terms that stay in cache repay one more sparse multiplication for this many dense.
_DENSE_PER_SPARSE = 16


def convolve(
    operator: Operator, x: Tensor, weights: list[Tensor], bias: Tensor | None, first: int
) -> Tensor:
    """`weights[i]` is [outputs, inputs], and belongs to the order `first + i`."""
    if not weights[0].requires_grad and any(weight.requires_grad for weight in weights):
        x = x.clone()  # PyG saves `x` for order 0 alone, so its caller may edit it
    outputs, inputs = weights[0].shape
    if not (
        (x.dim() == 2 or (not first and min(outputs, inputs) >= _NARROWEST_BATCH))
        and dense.suits(x, weights[0], len(weights))
        and operator.pattern.by_row.offsets.shape[0] == x.shape[-2] + 1
    ):
        return _in_parts(operator, x, bias, first, *weights)
    learns = x.requires_grad or weights[0].requires_grad
    if torch.is_grad_enabled() and (learns or _learns(operator)):
        if not _repays_native_backward(operator, x, outputs, inputs, len(weights)):
            return _in_parts(operator, x, bias, first, *weights)
        if x.dim() > 2 and not x.is_contiguous():
            x = x.contiguous()  # torch saves a packed copy too, so its caller may edit `x`
        elif weights[0].requires_grad and (outputs > inputs or (outputs == inputs and not first)):
            x = x.clone()  # in parts such a layer does not save `x`, so its caller may edit it
    return _fused(operator, x, bias, first, *weights)


def sum_of_terms(operator: Operator, projected: Tensor, bias: Tensor | None, terms: int) -> Tensor:
    """The layer after its dense product, which joins `terms` orders from 0, or else is order 1."""
    bias = products.as_bias(bias, projected)
    if terms:
        return recurrences.clenshaw(operator, dense.split(projected, terms), bias, True)
    return products.spmm(operator, projected, bias=bias)


def _learns(operator: Operator) -> bool:
    _, weight, diagonal, _, _ = operator
    return weight.requires_grad or (diagonal is not None and diagonal.requires_grad)


def _repays_native_backward(
    operator: Operator, x: Tensor, outputs: int, inputs: int, count: int
) -> bool:
    """It takes fixed edge weights, and always makes its products at the output's width.

    In parts, they would be at the input's, or none if `x` has no gradient.
    """
    if _learns(operator):
        return False
    if outputs < inputs or (outputs == inputs and x.requires_grad):
        return True
    if is_tracing():
        return False
    edges = operator.weight.shape[0]
    if x.dim() == 2:
        return edges * outputs * count < _WORK_OF_A_CALL
    widening = outputs - inputs * x.requires_grad
    return _DENSE_PER_SPARSE * edges * widening <= x.shape[-2] * inputs * outputs


def _in_parts(operator: Operator, x: Tensor, bias: Any, first: int, *weights: Tensor) -> Tensor:
    (outputs, inputs), terms = weights[0].shape, 0 if first else len(weights)
    # Projecting first saves only `x` for backward, but needs a sparse product there even if `x`
    # has no gradient.
    projects_first = outputs < inputs or (outputs == inputs and not terms and x.requires_grad)
    if dense.may_overflow(x):
        projects_first = not terms
    weight = torch.cat(weights, 0 if projects_first else 1) if terms else weights[0]
    wide_enough = not terms or min(outputs, inputs) >= dense.NARROWEST_TERM
    is_own = wide_enough and dense.is_faster(x, weight)
    if projects_first and is_own and terms:
        z = dense.own_linear(x, weight, None, 0, terms)
        return recurrences.clenshaw(operator, z, products.as_bias(bias, z), False)
    if projects_first:
        return sum_of_terms(operator, dense.linear(x, weight), bias, terms)
    if terms:
        stack = recurrences.basis(operator, x, terms, not is_own)
    else:
        stack = products.spmm(operator, x)
    if is_own:
        return dense.own_linear(stack, weight, bias, terms, 0)
    return dense.linear(dense.join(stack, terms), weight, bias)


def _kernel(operator: Operator, x: Tensor, bias: Any, first: int, *weights: Tensor) -> Any:
    return kernels.convolve(*planned(operator, x), x, weights, bias, first)


def _rows(features: Tensor) -> Tensor:
    return features.reshape(-1, features.shape[-1])


def _backward(grad: Tensor, call: Any, wanted: set[str]) -> dict[str, Any]:
    operator, x, _, first, weights, _, _ = call
    if wanted == {"bias"}:
        return {"bias": products.bias_gradient(grad)}
    to_x, to_weights, to_bias = "x" in wanted, "weights" in wanted, "bias" in wanted
    if dense.needs_torchs_backward(grad) or is_batched_gradient(grad):
        terms = recurrences.basis(operator.t(), grad, first + len(weights), False).unbind()[first:]
        return {
            "x": to_x and sum(term @ weight for term, weight in zip(terms, weights, strict=True)),
            "weights": to_weights and [_rows(term).t() @ _rows(x) for term in terms],
            "bias": to_bias and products.bias_gradient(grad),
        }
    operands = (
        or_blank(x, grad),
        weights if to_x else [grad.new_empty(one) for one in weights],
        first,
    )
    found = kernels.convolve_backward(
        *planned(operator.t(), grad), grad, *operands, to_x, to_weights, to_bias
    )
    return {"x": to_x and found.pop(0), "bias": to_bias and found.pop(), "weights": found}


_fused = Operation(
    "convolve(Operator, Tensor x, Tensor? bias, int first, Tensor[] weights) -> Tensor",
    kernel=_kernel,
    fallback=_in_parts,
    backward=_backward,
    needs={"x": "operator weights", "weights": "operator x"},
)
