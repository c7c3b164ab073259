"""Inputs for the CUDA kernels, and checks of their results against SciPy in float64."""

import itertools
from typing import NamedTuple

import numpy as np
import scipy.sparse
import torch
from plan_model import plan_for

TYPE_NAMES = {
    torch.float32: "float",
    torch.float64: "double",
    torch.float16: "__half",
    torch.bfloat16: "__nv_bfloat16",
}
# Every element type, with every pack of up to 16 bytes.
VARIANTS = [(dtype, n) for dtype in TYPE_NAMES for n in (1, 2, 4, 8) if n * dtype.itemsize <= 16]
# Shared memory holds sums, which are at least four bytes wide.
PANEL_VARIANTS = [(dtype, pack) for dtype, pack in VARIANTS if pack <= 4]
# The extrema move 16 bytes of winners, or else one element.
WINNER_VARIANTS = [(dtype, n) for dtype in TYPE_NAMES for n in (1, 16 // max(dtype.itemsize, 4))]
WINNER_KERNELS = ["extremum", "extremum_join", "winner_spmm", "winner_join", "winner_sddmm"]
# The walk and the operation behind each of these kernels.
WALKS = {
    "step": ("reduce", "Product"),
    "join": ("join", "Product"),
    "sddmm": ("map", "SampledProduct"),
    "extremum": ("reduce", "Extremum"),
    "extremum_join": ("join", "Extremum"),
    "winner_spmm": ("reduce", "WinnerProduct"),
    "winner_join": ("join", "WinnerProduct"),
    "winner_sddmm": ("map", "WinnerSample"),
}

# Empty rows at both ends, short ones, two for a block each, and one for several blocks.
MIXED_ROWS = [0, 0, 1, 2, 3, 4, 5, 0, 1030, 7, 9, 31, 33, 70, 1, 0, 0, 2, 130, 3, 0]
FORMS = ["basis", "interleaved", "filter", "clenshaw", "monomial", "filter per column"]
NEVER = 2**20
AS_CHAIN = {"min_panel_percent": NEVER}
AS_WIDE_PANELS = {"min_panel_percent": 0, "wide_panel_percent": 0, "min_narrow_terms": 0}
PADDED = {"min_padded_degree": 0, "busy_threads": 0}
IN_MANY_BLOCKS = {"one_block_items": 0, "sort_warps": 1}


def variant_id(value):
    return str(value).removeprefix("torch.")


def variant_name(kernel, dtype, pack):
    name, *operation = WALKS.get(kernel, [kernel])
    return f"{name}_kernel<{', '.join([*operation, TYPE_NAMES[dtype], str(pack)])}>"


def padded_names(dtype):
    """The launches of a step on padded features, if it has split rows."""
    ragged = f"{16 // dtype.itemsize}, ragged"
    steps = [variant_name(kernel, dtype, ragged) for kernel in ("step", "join")]
    return [f"pad_kernel<{TYPE_NAMES[dtype]}>", *steps]


def _accumulation_dtype(dtype):
    return torch.promote_types(dtype, torch.float32)


def assert_launched(kernels, *names):
    """Only the emulator sees launches. Elsewhere the same sizes select the same kernels."""
    if kernels.launches is not None:
        assert [launch.kernel for launch in kernels.launches] == list(names)


class Matrix(NamedTuple):
    offsets: torch.Tensor
    columns: torch.Tensor
    plan: torch.Tensor
    values: torch.Tensor
    diagonal: torch.Tensor | None

    def to_scipy(self, cols):
        arrays = self.values.double().numpy(), self.columns.numpy(), self.offsets.numpy()
        matrix = scipy.sparse.csr_array(arrays, (len(self.offsets) - 1, cols), copy=True)
        if self.diagonal is not None:
            matrix = matrix + scipy.sparse.dia_array((self.diagonal.numpy(), 0), matrix.shape)
        return matrix


def random_matrix(lengths, dtype=torch.float32, cols=None, plan="trimmed"):
    """Square with a diagonal, unless `cols` is given. Long and short rows sum to the same size."""
    lengths = torch.tensor(lengths)
    entries, dtype = int(lengths.sum()), _accumulation_dtype(dtype)
    offsets = torch.cat((lengths.new_zeros(1), lengths.cumsum(0))).int()
    columns = torch.randint(cols or len(lengths), (entries,), dtype=torch.int32)
    values = torch.randn(entries, dtype=dtype) / (2 * lengths.repeat_interleave(lengths).sqrt())
    diagonal = torch.randn(len(lengths), dtype=dtype) / 4 if cols is None else None
    words = plan_for(offsets, plan) if plan else offsets[:0]
    return Matrix(offsets, columns, words, values, diagonal)


def features(*shape, dtype=torch.float32, offset=0, padding=0):
    """Starts `offset` elements into its memory, with `padding` after each row. Gaps hold NaN."""
    strides = torch.empty(*shape[:-1], shape[-1] + padding).stride()
    size = offset + max(shape[0] * strides[0] - padding, 0)
    view = torch.full((size,), torch.nan, dtype=dtype).as_strided(shape, strides, offset)
    return view.copy_(torch.randn(shape, dtype=torch.float64))


def _wide(tensor):
    return tensor.double().numpy()


def _product(matrix, x):
    return np.stack([matrix @ signal for signal in x])


def _roundoff(dtype):
    return torch.finfo(dtype).eps / 2


def _assert_within(actual, expected, bound):
    assert actual.shape == expected.shape
    wrong = np.argwhere(~(abs(_wide(actual) - expected) <= bound))
    assert len(wrong) == 0, f"{len(wrong)} of {expected.size} are wrong, first {wrong[:5].tolist()}"


def _assert_sum(actual, expected, magnitude):
    """One rounding to the output's type, and a few to the accumulator's at the terms' size."""
    summing = 16 * _roundoff(_accumulation_dtype(actual.dtype)) * magnitude
    stored = _roundoff(actual.dtype) * np.maximum(abs(expected), torch.finfo(actual.dtype).tiny)
    _assert_within(actual, expected, stored + summing)


def check_spmm(kernels, matrix, x, p=None, q=None, bias=None, mean=False):
    alpha, beta, gamma = 1.5, -0.75, 0.25
    y = kernels.spmm(*matrix, x, p, q, bias, alpha, beta, gamma, mean)
    if mean:
        lengths = matrix.offsets.diff()
        matrix = matrix._replace(values=matrix.values.double() / lengths.repeat_interleave(lengths))
    addends = [f * _wide(t) for f, t in ((beta, p), (gamma, q), (1, bias)) if t is not None]
    diagonal = None if matrix.diagonal is None else matrix.diagonal.abs()
    sizes = matrix._replace(values=matrix.values.abs(), diagonal=diagonal).to_scipy(x.shape[1])
    expected = alpha * _product(matrix.to_scipy(x.shape[1]), _wide(x)) + sum(addends)
    _assert_sum(y, expected, alpha * _product(sizes, abs(_wide(x))) + sum(map(abs, addends)))
    return y


def check_fused_spmm(kernels, matrix, batch, width, dtype=torch.float32, mean=False, **layout):
    """With every term of the epilogue."""
    shape = batch, len(matrix.offsets) - 1, width
    x, p, q = (features(*shape, dtype=dtype, **layout) for _ in range(3))
    bias = features(width, dtype=matrix.values.dtype, offset=1)
    return check_spmm(kernels, matrix, x, p, q, bias, mean)


def check_sddmm(kernels, matrix, left, right):
    order = torch.randperm(len(matrix.columns), dtype=torch.int32)
    out = kernels.sddmm(*matrix[:3], order, left, right)
    rows = np.repeat(np.arange(left.shape[1]), np.diff(matrix.offsets.numpy()))
    terms = _wide(left)[:, rows] * _wide(right)[:, matrix.columns.numpy()]
    _assert_sum(out[order.long()], terms.sum((0, 2)), abs(terms).sum((0, 2)))


def check_extremum(kernels, matrix, x, smallest=False):
    """Exactly: NumPy's argmax also takes the first NaN, or else the first of equal maxima."""
    order = torch.randperm(len(matrix.columns), dtype=torch.int32)
    messages = matrix.values.unsqueeze(1) * x[:, matrix.columns.long()]
    expected = messages.new_zeros(len(x), len(matrix.offsets) - 1, x.shape[2])
    expected_winners = torch.full(expected.shape, len(order))
    for row, (begin, end) in enumerate(itertools.pairwise(matrix.offsets.tolist())):
        if end > begin:
            members = messages[:, begin:end].numpy()
            at = begin + torch.from_numpy(members.argmin(1) if smallest else members.argmax(1))
            expected[:, row] = messages.gather(1, at.unsqueeze(1)).squeeze(1)
            expected_winners[:, row] = order[at]
    for names_winners in (False, True):
        y, winners = kernels.extremum(*matrix[:3], order, matrix.values, x, smallest, names_winners)
        torch.testing.assert_close(y, expected.to(x.dtype), rtol=0, atol=0, equal_nan=True)
    assert winners.tolist() == expected_winners.tolist()


def _random_winners(owners, order, like):
    """Each of the nodes of `like` names entries that it `owns`, and now and then some other."""
    winners = torch.randint(len(order) + 1, like.shape)
    for node in owners.unique():
        own = order[owners == node].long()
        chosen = own[torch.randint(len(own), winners[:, node].shape)]
        winners[:, node] = chosen.where(torch.rand(chosen.shape) < 0.9, winners[:, node])
    return winners if like.dtype is torch.float64 else winners.int()


def check_winner_spmm(kernels, matrix, x):
    order, columns = torch.randperm(len(matrix.columns), dtype=torch.int32), matrix.columns.long()
    winners = _random_winners(columns, order, x)
    y = kernels.winner_spmm(*matrix[:3], order, matrix.values, winners, x)
    terms = matrix.values.unsqueeze(1) * x[:, columns].double()
    terms = terms.where(winners[:, columns] == order.unsqueeze(1), 0)
    rows, zeros = torch.repeat_interleave(matrix.offsets.diff()), y.new_zeros(y.shape).double()
    _assert_sum(y, *(zeros.index_add(1, rows, part).numpy() for part in (terms, terms.abs())))


def check_winner_sddmm(kernels, matrix, left, right):
    order = torch.randperm(len(matrix.columns), dtype=torch.int32)
    rows = torch.repeat_interleave(matrix.offsets.diff()).long()
    winners = _random_winners(rows, order, left)
    out = kernels.winner_sddmm(*matrix[:3], order, winners, left, right)
    terms = left[:, rows].double() * right[:, matrix.columns.long()].double()
    terms = terms.where(winners[:, rows] == order.unsqueeze(1), 0).numpy()
    _assert_sum(out[order.long()], terms.sum((0, 2)), abs(terms).sum((0, 2)))


def _terms(operator, x, count, monomial=False):
    terms = [x, _product(operator, x)]
    while len(terms) < count:
        product = _product(operator, terms[-1])
        terms.append(product if monomial else 2 * product - terms[-2])
    return np.stack(terms[:count])


def _coefficients(matrix, terms, width, per_column):
    """Also returns them in a shape that scales a stack of terms."""
    shape = (terms, width) if per_column else (terms,)
    coefficients = features(*shape, dtype=matrix.values.dtype, offset=1)
    return coefficients, _wide(coefficients).reshape(terms, 1, 1, -1)


def _error_per_order(matrix, x):
    """Each order may round once to the features' type, at the size of the largest term."""
    return _roundoff(x.dtype) + 8 * _roundoff(matrix.values.dtype)


def check_adjoint(kernels, matrix, terms, x, partner, monomial=False, per_column=False):
    coefficients, factors = _coefficients(matrix, terms, x.shape[2], per_column)
    y, dots = kernels.adjoint(*matrix, x, partner, coefficients, monomial)
    stack = _terms(matrix.to_scipy(x.shape[1]), _wide(x), terms, monomial)
    error, parts = terms * _error_per_order(matrix, x), stack * factors
    _assert_within(y, parts.sum(0), error * np.abs(parts).max())
    products, axes = stack * _wide(partner), (1, 2) if per_column else (1, 2, 3)
    _assert_within(dots, products.sum(axes), error * np.sqrt((products**2).sum(axes)).max())


def check_bank(kernels, matrix, terms, signals, monomial=False):
    """`signals` is [filters, batch, nodes, width]. The adjoint runs last."""
    x, operator = signals[:1], matrix.to_scipy(signals.shape[2])
    coefficients = features(terms, len(signals), dtype=matrix.values.dtype, offset=1)
    stacks = np.stack([_terms(operator, one, terms, monomial) for one in _wide(signals)], 1)
    error, factors = terms * _error_per_order(matrix, x), _wide(coefficients)[..., None, None, None]
    y, parts = (
        kernels.filter(*matrix, x, coefficients[..., None], monomial),
        stacks[:, :1] * factors,
    )
    _assert_within(y, parts.sum(0), error * np.abs(parts).max())
    partners = features(*signals.shape, dtype=signals.dtype)
    _, dots = kernels.adjoint(*matrix, x, partners, coefficients[..., None], monomial)
    products = (stacks[:, :1] * _wide(partners)).reshape(terms, len(signals), 1, -1)
    _assert_within(dots, products.sum(3), error * np.sqrt((products**2).sum(3)).max())
    y, parts = kernels.filter(*matrix, signals, coefficients[:, None], monomial), stacks * factors
    _assert_within(y[0], parts.sum((0, 1)), error * np.abs(parts).sum(1).max())


def check_recurrence(kernels, form, matrix, terms, batch, width, dtype=torch.float32, **layout):
    nodes = len(matrix.offsets) - 1
    z = features(terms, batch, nodes, width, dtype=dtype, **layout)
    check_recurrence_on(kernels, form, matrix, z)


def check_recurrence_on(kernels, form, matrix, z):
    """`z` is [terms, batch, nodes, width]; the forms with one input take its last term."""
    terms, _, nodes, width = z.shape
    operator, x = matrix.to_scipy(nodes), z[-1]
    if form == "clenshaw":
        bias = features(width, dtype=matrix.values.dtype, offset=1)
        actual = kernels.clenshaw(*matrix, z, bias)
        parts = [_terms(operator, _wide(z[k]), k + 1)[k] for k in range(terms)]
        expected = sum(parts) + _wide(bias)
    elif form in ("filter", "monomial", "filter per column"):
        coefficients, factors = _coefficients(matrix, terms, width, form == "filter per column")
        actual = kernels.filter(*matrix, x, coefficients, form == "monomial")
        parts = _terms(operator, _wide(x), terms, form == "monomial") * factors
        expected = sum(parts)
    else:
        actual = kernels.basis(*matrix, x, terms, form == "interleaved")
        parts = _terms(operator, _wide(x), terms)
        expected = np.moveaxis(parts, 0, 2) if form == "interleaved" else parts
    _assert_within(actual, expected, terms * _error_per_order(matrix, z) * np.abs(parts).max())


def edges_with_lengths(lengths):
    """The first four arguments of `prepare`, for a shuffled list with rows of these lengths."""
    edge_rows = torch.repeat_interleave(torch.tensor(lengths, dtype=torch.int64))
    edge_rows, nodes = edge_rows[torch.randperm(len(edge_rows))], len(lengths)
    return edge_rows, torch.randint_like(edge_rows, max(nodes, 1)), nodes, nodes


def check_prepare(
    kernels,
    edge_rows,
    edge_columns,
    rows,
    columns,
    *,
    transposes=True,
    trims=True,
    waits=True,
    split_row=256,
):
    pattern, in_range, has_loops = kernels.prepare(
        edge_rows, edge_columns, rows, columns, transposes, trims, waits
    )
    assert in_range
    if waits or kernels.device != "cpu":
        assert has_loops == (bool((edge_rows == edge_columns).any()) or not waits)
    if kernels.launches is not None:
        assert kernels.waits == waits
    sides = [(edge_rows, edge_columns, rows), (edge_columns, edge_rows, columns)][: 1 + transposes]
    assert len(pattern) == 4 * len(sides)
    for index, (keys, others, size) in enumerate(sides):
        offsets, sorted_others, plan, order = pattern[4 * index : 4 * index + 4]
        expected = np.argsort(keys.numpy(), kind="stable")
        counts = np.bincount(keys.numpy(), minlength=size)
        np.testing.assert_array_equal(order, expected)
        np.testing.assert_array_equal(sorted_others, others[expected])
        np.testing.assert_array_equal(offsets, np.concatenate(([0], counts.cumsum())))
        if kernels.device != "cpu":
            np.testing.assert_array_equal(
                plan, plan_for(offsets, "trimmed" if trims else "padded", split_row)
            )
