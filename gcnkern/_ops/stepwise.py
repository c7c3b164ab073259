"""The recurrences as Python loops over the differentiable product.

They serve the fallback, shards, torch.func, and the gradients that need every intermediate term.
P_k is Chebyshev's T_k, or with `monomial` the k-th power.
"""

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
    return lambda k: (coefficients[k] * x).to(x.dtype)


def dots(left: Tensor, right: Tensor, like: Tensor) -> Tensor:
    """The dot product in the shape and dtype of `like`: one number, or one for each column."""
    if like.dim() == 0:
        return repeatable.total(row_dots(left, right))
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
    return _last(clenshaw_states(operator, addends, count, monomial))


def adjoint(
    operator: Operator, x: Tensor, partner: Tensor, coefficients: Tensor, monomial: bool
) -> tuple[Tensor, Tensor]:
    total, found = torch.zeros_like(x), coefficients.new_empty((0, *coefficients.shape[1:]))
    for k, term in enumerate(terms(operator, x, coefficients.shape[0], monomial)):
        total = torch.addcmul(total, coefficients[k], term)
        # One growing tensor: a small one kept for each term would pin the freed terms in the heap.
        found = torch.cat([found, dots(term, partner, coefficients[k]).unsqueeze(0)])
    return total.to(x.dtype), found


def _last(states: Iterator[tuple[int, Tensor]]) -> Tensor:
    for _, state in states:
        total = state
    return total
