"""The recurrences as Python loops over the differentiable product.

They serve the fallback, shards, torch.func, and the gradients that need every intermediate term.
P_k is Chebyshev's T_k, or with `monomial` the k-th power.
"""

import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from gcnkern._backend.torch_internals import EAGER, mode_of
from gcnkern._ops import repeatable
from gcnkern._ops.fallback import moved_dim
from gcnkern._ops.operator import Operator
from gcnkern._ops.products import row_dots, spmm

Addends = Callable[[int], Tensor]


def growth(k: int, monomial: bool) -> float:
    """The factor on the product with P_{k-1} in P_k."""
    return 1.0 if monomial or k == 1 else 2.0


def _permuted_once(operator: Operator) -> Operator:
    return operator.presorted(both_ways=False) if mode_of(operator.weight) is EAGER else operator


def terms(operator: Operator, x: Tensor, count: int, monomial: bool = False) -> Iterator[Tensor]:
    """Yields P_0 x, P_1 x and so on."""
    operator = _permuted_once(operator)
    previous, current = None, x
    yield current
    for k in range(1, count):
        following = spmm(operator, current, q=previous, alpha=growth(k, monomial), gamma=-1.0)
        previous, current = None if monomial else current, following
        yield current


def clenshaw_states(
    operator: Operator, addend: Addends, count: int, monomial: bool, bias: Tensor | None = None
) -> Iterator[tuple[int, Tensor]]:
    """Yields (k, b_k) from k = count - 1 down; b_0 is the sum of P_k addend(k), plus bias."""
    operator = _permuted_once(operator)
    previous, current = None, addend(count - 1)
    yield count - 1, current
    for k in range(count - 2, -1, -1):
        alpha, shift = growth(k + 1, monomial), None if k else bias
        following = spmm(operator, current, addend(k), previous, shift, alpha, 1.0, -1.0)
        previous, current = None if monomial else current, following
        yield k, current


def multiples(coefficients: Tensor, x: Tensor) -> Addends:
    return lambda k: _times(coefficients[k], x).to(x.dtype)


def _times(factors: Tensor, x: Tensor) -> Tensor:
    """By one number, by one for each column, or by a bank's matrix along the first dimension."""
    if factors.dim() < 2:
        return factors * x
    return (factors.reshape(*factors.shape, *[1] * (x.dim() - 1)) * x).sum(1)


def dots(left: Tensor, right: Tensor, like: Tensor) -> Tensor:
    """In the shape and dtype of `like`: one, one for each column, or a bank's matrix."""
    if like.dim() == 0:
        return repeatable.total(row_dots(left, right))
    if like.dim() == 2:
        products = left.to(like.dtype).unsqueeze(1) * right
        return repeatable.total(products.reshape(*like.shape, right.shape[1:].numel()))
    products = (left.to(like.dtype) * right).transpose(0, -1)
    return repeatable.total(products.reshape(like.shape[0], products.shape[1:].numel()))


def basis(operator: Operator, x: Tensor, count: int, interleaved: bool) -> Tensor:
    stack = list(terms(operator, x, count))
    return moved_dim(torch.stack(stack, x.dim() - 1), -2, 0) if interleaved else torch.stack(stack)


def clenshaw(operator: Operator, z: Tensor, bias: Tensor | None, interleaved: bool) -> Tensor:
    addends = z.unbind()
    return _last(clenshaw_states(operator, lambda k: addends[k], len(addends), False, bias))


def filter(operator: Operator, x: Tensor, coefficients: Tensor, monomial: bool) -> Tensor:
    addends, count = multiples(coefficients, x), coefficients.shape[0]
    if coefficients.dim() == 3 and x.shape[0] == 1:  # the filters share its terms
        parts = map(_times, coefficients.unbind(), terms(operator, x, count, monomial))
        return functools.reduce(torch.add, parts).to(x.dtype)
    return _last(clenshaw_states(operator, addends, count, monomial))


def adjoint(
    operator: Operator, x: Tensor, partner: Tensor, coefficients: Tensor, monomial: bool
) -> tuple[Tensor, Tensor]:
    is_bank, found = coefficients.dim() == 3, coefficients.new_empty((0, *coefficients.shape[1:]))
    total = x.new_empty(0) if is_bank else torch.zeros_like(x)
    for k, term in enumerate(terms(operator, x, coefficients.shape[0], monomial)):
        total = total if is_bank else torch.addcmul(total, coefficients[k], term)
        # One growing tensor: a small one kept for each term would pin the freed terms in the heap.
        found = torch.cat([found, dots(partner, term, coefficients[k]).unsqueeze(0)])
    return total.to(x.dtype), found


def _last(states: Iterator[tuple[int, Tensor]]) -> Tensor:
    for _, state in states:
        total = state
    return total
