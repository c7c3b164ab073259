"""The polynomial recurrences, each one native call, with their gradients.

All need two terms or more. The basis and Clenshaw's sum are each other's adjoints on the
transposed operator. Stacks of terms have shape [terms, ..., nodes, width]; `interleaved` asks
for those made here to lie in memory as [..., nodes, terms, width], which one dense product reads.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gcnkern._backend import kernels
from gcnkern._ops import stepwise
from gcnkern._ops.define import Operation, shape_of
from gcnkern._ops.operator import Operator
from gcnkern._ops.products import bias_gradient, row_dots, sddmm
from gcnkern._ops.renumbering import planned

_NUMBERS = {"weight", "diagonal"}


def _operator_gradients(
    wanted: set[str],
    operator: Operator,
    addend: stepwise.Addends,
    terms: Sequence[Tensor],
    monomial: bool = False,
) -> dict[str, Any]:
    """Of the sum of <addend(k), P_k x> to weight, diagonal and x, given each P_k x."""
    to_weight = to_diagonal = operator.weight.new_zeros(())
    for k, state in stepwise.clenshaw_states(operator.t(), addend, len(terms), monomial):
        alpha = stepwise.growth(k, monomial)
        if k > 0 and "weight" in wanted:
            to_weight = to_weight.add(sddmm(operator.pattern, state, terms[k - 1]), alpha=alpha)
        if k > 0 and "diagonal" in wanted:
            to_diagonal = to_diagonal.add(row_dots(state, terms[k - 1]), alpha=alpha)
    return {"weight": to_weight, "diagonal": to_diagonal, "x": state}


def _basis_kernel(operator: Operator, x: Tensor, count: int, interleaved: bool) -> Any:
    stack = kernels.basis(*planned(operator, x, count - 1), x, count, interleaved)
    return stack.movedim(-2, 0) if interleaved else stack


def _basis_backward(grad: Tensor, call: Any, wanted: set[str]) -> dict[str, Any]:
    if wanted & _NUMBERS:
        return _operator_gradients(wanted, call.operator, grad.__getitem__, call.result.unbind())
    return {"x": clenshaw(call.operator.t(), grad, None, call.interleaved)}


# T_0 x to T_{count-1} x.
basis: Operation = Operation(
    "basis(Operator, Tensor x, int count, bool interleaved) -> Tensor",
    kernel=_basis_kernel,
    fallback=stepwise.basis,
    backward=_basis_backward,
    needs={"operator": "operator result", "x": "operator"},
    shard=lambda operator, *operands: operator.pattern.basis(operator, *operands),
)


def _clenshaw_backward(grad: Tensor, call: Any, wanted: set[str]) -> dict[str, Any]:
    found = {"bias": "bias" in wanted and bias_gradient(grad)}
    if wanted - {"bias"}:
        transposed = call.operator.t()
        found["z"] = terms = basis(transposed, grad, shape_of(call.z)[0], call.interleaved)
    if wanted & _NUMBERS:
        found |= _operator_gradients(wanted, transposed, call.z.__getitem__, terms.unbind())
    return found


# The sum of T_k z[k], plus bias.
clenshaw: Operation = Operation(
    "clenshaw(Operator, Tensor z, Tensor? bias, bool interleaved) -> Tensor",
    kernel=lambda operator, z, bias, _: kernels.clenshaw(*planned(operator, z), z, bias),
    fallback=stepwise.clenshaw,
    backward=_clenshaw_backward,
    needs={"operator": "operator z", "z": "operator"},
    shard=stepwise.clenshaw,
)


def _filter_backward(grad: Tensor, call: Any, wanted: set[str]) -> dict[str, Any]:
    operator, x, coefficients, monomial, _, _ = call
    if wanted == {"coefficients"}:  # only their shape was saved
        coefficients = grad.new_zeros(coefficients, dtype=operator.weight.dtype)
    is_bank = coefficients.dim() == 3
    transposed = coefficients.mT if is_bank else coefficients
    if wanted & _NUMBERS:
        terms = list(stepwise.terms(operator, x, coefficients.shape[0], monomial))
        multiples = stepwise.multiples(transposed, grad)
        found = _operator_gradients(wanted, operator, multiples, terms, monomial)
        if "coefficients" in wanted:
            dots = [stepwise.dots(grad, term, coefficients[0]) for term in terms]
            found["coefficients"] = torch.stack(dots)
        return found
    if "coefficients" in wanted and not is_bank:
        to_x, to_coefficients = adjoint(operator.t(), grad, x, coefficients, monomial)
        return {"x": to_x, "coefficients": to_coefficients}
    found = {"x": "x" in wanted and filter(operator.t(), grad, transposed, monomial)}
    # A bank's dots take the terms of the side that has one signal.
    if "coefficients" in wanted and x.shape[0] == 1:
        found["coefficients"] = adjoint(operator, x, grad, coefficients, monomial)[1]
    elif "coefficients" in wanted:
        found["coefficients"] = adjoint(operator.t(), grad, x, transposed, monomial)[1].mT
    return found


# The sum of coefficients[k] * P_k x, where P_k is T_k or the k-th power. The coefficients are
# [terms], or [terms, width]. A bank's are [terms, outputs, inputs], with one output or one input;
# those are then the first dimensions of the result and of x.
filter: Operation = Operation(
    "filter(Operator, Tensor x, Tensor coefficients, bool monomial=False) -> Tensor",
    kernel=lambda operator, x, c, monomial: kernels.filter(
        *planned(operator, x, len(c) - 1), x, c, monomial
    ),
    fallback=stepwise.filter,
    backward=_filter_backward,
    needs={
        "operator": "operator x coefficients",
        "x": "operator coefficients",
        "coefficients": "operator x",
    },
    shard=stepwise.filter,
)
# `filter`, and in the coefficients' shape, the dot products of each P_k x with `partner`. A bank
# must have one input. It has a partner for each output, and gives an empty tensor for `filter`.
adjoint = Operation(
    "adjoint(Operator, Tensor x, Tensor partner, Tensor coefficients, bool monomial)"
    " -> (Tensor, Tensor)",
    kernel=lambda operator, x, partner, c, monomial: kernels.adjoint(
        *planned(operator, x, len(c) - 1), x, partner, c, monomial
    ),
    fallback=stepwise.adjoint,
)
