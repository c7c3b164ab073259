"""Whether ChebConv may use a result of `scaled_laplacian` in place of its own Laplacian.

The function sums a degree over the edges that a node receives. The layer, like PyG's, sums over
those that it sends. A saved graph holds only its numbers, so those decide.
"""

import torch
from torch import Tensor

from gcnkern._backend import devices
from gcnkern._backend.torch_internals import refuse_if
from gcnkern._graph.matrix import Matrix, ones_on
from gcnkern._ops.operator import Operator
from gcnkern._ops.products import spmm

_TOLERANCE = 1e-4


def checked(matrix: Matrix, dtype: torch.dtype, normalization: str | None) -> Operator:
    operator = matrix.own.map(lambda part: part.to(dtype))
    with torch.no_grad():
        differs = _differs(operator.map(Tensor.detach), normalization)
    refuse_if(
        differs,
        f"this result of scaled_laplacian is not the operator of ChebConv(normalization="
        f"{normalization!r}), which sums degrees over the edges that a node sends. For PyG's"
        " numbers, pass the layer the original graph. To apply this operator as it stands, call"
        " chebyshev_basis or chebyshev_filter",
        devices.may_wait(differs),
    )
    return operator


def _differs(operator: Operator, normalization: str | None) -> Tensor:
    pattern, weight, diagonal, _, _ = operator
    places = torch.arange(pattern.shape[0], dtype=weight.dtype, device=weight.device)
    own = torch.ones_like(places) if diagonal is None else diagonal + 1

    def anywhere(flags: Tensor) -> Tensor:
        return pattern.largest([flags.to(weight.dtype)], 0.0) > 0

    def apart(first: Tensor, second: Tensor) -> Tensor:
        return (first - second).abs() > _TOLERANCE * (second.abs() + 0.01)

    def sums(links: Operator, x: Tensor) -> tuple[Tensor, Tensor]:
        return spmm(links, x[:, None])[:, 0], spmm(links.t(), x[:, None])[:, 0]

    links, ones = Operator(pattern, -weight), torch.ones_like(places)
    received, sent = sums(links, ones)
    # With negative weights the two have different defaults for lambda_max.
    is_signed = anywhere(weight > 0)
    if normalization is None:
        return is_signed | anywhere(apart(sent, own))
    is_unnormalized = anywhere(apart(own, pattern.largest([own], 0.0)) | (own == 0))
    # An edge from a node that receives nothing has vanished from the numbers.
    is_one_way = anywhere(torch.ne(*sums(ones_on(pattern, weight.dtype), ones)))
    is_uneven = anywhere(apart(sent, received) | (apart(sent, own) & (sent != 0)))
    if normalization == "sym":
        is_uneven = is_uneven & anywhere(apart(*sums(links, 2 + places.sin())))
    return is_signed | is_unnormalized | is_one_way | is_uneven
