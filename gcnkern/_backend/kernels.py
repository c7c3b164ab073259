"""Schemas and shape rules of the native ops, which `csrc/common` and `csrc/cpu` implement.

These ops are private and have no gradients. They check shapes, dtypes and devices, and all but
`prepare` trust the contents of their index tensors.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gcnkern._backend import devices, torch_internals

library = torch.library.Library("gcnkern", "FRAGMENT")

_PATTERN = "Tensor offsets, Tensor columns, Tensor plan"
_OPERATOR = f"{_PATTERN}, Tensor values, Tensor? diagonal"
_STEP = (
    "Tensor x, Tensor? p=None, Tensor? q=None, Tensor? bias=None,"
    " float alpha=1.0, float beta=1.0, float gamma=1.0, bool mean=False"
)
FORMULA = "str kind, str loops, float loop_weight, bool by_column, str bound, float lambda_max"


def accumulation_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of weights and sums for features of `dtype`."""
    return torch.float64 if dtype is torch.float64 else torch.float32


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`Tensor.to` takes microseconds to find that it has nothing to do."""
    return tensor if tensor.dtype is dtype else tensor.to(dtype)


def plan_size(entries: int) -> int:
    """The length of an untrimmed plan of long rows, whose format is in `csrc/cuda/plan.h`."""
    return 4 * (entries // 32 + 2) + 1


def has_diagonal(kind: str, loops: str, bound: str, lambda_max: float) -> bool:
    """False where a normalisation's diagonal is zero whatever the graph."""
    if kind == "gcn":
        return loops != "none"
    return kind == "unnormalized" or bound != "given" or lambda_max != 2


def define(schema: str, fake: Callable[..., Any] | None) -> Callable[..., Any]:
    name = library.define(schema)
    library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    if fake is not None:
        torch.library.register_fake(f"gcnkern::{name}", fake, lib=library)
    op = torch_internals.native_call(getattr(torch.ops.gcnkern, name).default)

    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return op(*args, **kwargs)
        except RuntimeError as error:
            # torch's stable ABI cannot throw this type, which batch-size finders catch.
            anchor = torch_internals.pytree.tree_leaves((args, kwargs))[0]
            if "out of memory" in str(error) and not devices.is_host(anchor):
                raise torch.OutOfMemoryError(str(error)) from None
            raise

    return call


def _on_operator(shape_rule: Callable[..., Any]) -> Callable[..., Any]:
    """Gives the rule the number of rows in place of the operator's five tensors."""

    def fake(offsets: Tensor, columns: Any, plan: Any, values: Any, _: Any, *rest: Any) -> Any:
        return shape_rule(offsets.shape[0] - 1, *rest)

    return fake


def _fake_basis(rows: int, x: Tensor, terms: int, interleaved: bool) -> Tensor:
    return x.new_empty((*x.shape[:-1], terms, x.shape[-1]) if interleaved else (terms, *x.shape))


def _fake_filter(rows: int, x: Tensor, coefficients: Tensor, *_: Any) -> Tensor:
    is_bank = coefficients.dim() == 3
    return x.new_empty((coefficients.shape[1], *x.shape[1:]) if is_bank else x.shape)


def _fake_adjoint(rows: int, x: Tensor, partner: Any, c: Tensor, _: bool) -> tuple[Tensor, Tensor]:
    return x.new_empty((0,) if c.dim() == 3 else x.shape), c.new_empty(c.shape)


def _fake_sddmm(offsets: Any, columns: Tensor, plan: Any, order: Any, left: Tensor, _: Any) -> Any:
    return left.new_empty(columns.shape, dtype=accumulation_dtype(left.dtype))


def _with_rows(x: Tensor, offsets: Tensor) -> Tensor:
    return x.new_empty((*x.shape[:-2], offsets.shape[0] - 1, x.shape[-1]))


def _fake_extremum(offsets: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    *_, x, _, names_winners = arguments
    y, dtype = _with_rows(x, offsets), torch.int64 if x.dtype is torch.float64 else torch.int32
    return y, y.new_empty(y.shape if names_winners else (0,), dtype=dtype)


def _walk(name: str, inputs: str, shape_rule: Callable[..., Any], outputs: str = "Tensor") -> Any:
    """An op of `csrc/common/attention.h`. Its rule gets the offsets, the order and the inputs."""
    schema = f"csr_{name}({_PATTERN}, Tensor order, {inputs}) -> {outputs}"
    return define(schema, lambda offsets, _, __, *rest: shape_rule(offsets, *rest))


def _fake_sums(offsets: Tensor, *arguments: Any) -> Tensor:
    return _with_rows([one for one in arguments if isinstance(one, Tensor)][-1], offsets)


def _fake_map(offsets: Tensor, order: Tensor, first: Tensor, x: Tensor, *_: Any) -> Tensor:
    return x.new_empty((*x.shape[:-2], order.shape[0], x.shape[-1]))


def _fake_heads(offsets: Tensor, order: Tensor, x: Tensor, *rest: Any) -> Tensor:
    return x.new_empty((order.shape[0], rest[-1]), dtype=accumulation_dtype(x.dtype))


def _fake_normalize(
    pattern: list[Tensor], weight: Any, has_loops: bool, wide: bool, *formula: Any
) -> list[Tensor]:
    offsets, columns = pattern[:2]
    kind, loops, _, _, bound, lambda_max = formula
    sizes = [columns.shape[0]] * (1 + len(pattern) // 4)
    sizes += [offsets.shape[0] - 1] * has_diagonal(kind, loops, bound, lambda_max)
    return [offsets.new_empty(n, dtype=torch.float64 if wide else torch.float32) for n in sizes]


def _two_per_feature(x: Tensor) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(x.shape[1], dtype=torch.float32) for _ in range(2))


def _fake_dense(x: Tensor, weight: Tensor, bias: Any, *options: int) -> Tensor:
    x_terms, y_terms, transposed = options
    rows, width = x.shape[1:-1] if x_terms else x.shape[:-1], weight.shape[int(transposed)]
    return x.new_empty((y_terms, *rows, width // y_terms) if y_terms else (*rows, width))


def _fake_dense_backward(grad: Tensor, x: Tensor, weight: Tensor, *options: int) -> Any:
    _, _, transposed, widens, to_x, to_weight, to_bias = options
    return (
        x.new_empty(x.shape if to_x else 0, dtype=torch.float32 if widens else x.dtype),
        x.new_empty(weight.shape if to_weight else 0, dtype=torch.float32),
        x.new_empty(weight.shape[int(transposed)] if to_bias else 0, dtype=torch.float32),
    )


def _fake_convolve_backward(
    rows: int, grad: Tensor, x: Tensor, weights: list[Tensor], first: int, *wanted: bool
) -> list[Tensor]:
    to_x, to_weights, to_bias = wanted
    shapes = [x.shape] * to_x + [weights[0].shape] * (len(weights) * to_weights)
    return [x.new_empty(shape) for shape in shapes + [grad.shape[-1:]] * to_bias]


spmm = define(
    f"csr_spmm({_OPERATOR}, {_STEP}) -> Tensor",
    _on_operator(lambda rows, x, *_: x.new_empty((*x.shape[:-2], rows, x.shape[-1]))),
)
spmm_into = define(f"csr_spmm_into({_OPERATOR}, Tensor(a!) y, {_STEP}) -> ()", lambda *_: None)
basis = define(
    f"csr_basis({_OPERATOR}, Tensor x, int terms, bool interleaved) -> Tensor",
    _on_operator(_fake_basis),
)
filter = define(
    f"csr_filter({_OPERATOR}, Tensor x, Tensor coefficients, bool monomial=False) -> Tensor",
    _on_operator(_fake_filter),
)
adjoint = define(
    f"csr_adjoint({_OPERATOR}, Tensor x, Tensor partner, Tensor coefficients, bool monomial)"
    " -> (Tensor, Tensor)",
    _on_operator(_fake_adjoint),
)
clenshaw = define(
    f"csr_clenshaw({_OPERATOR}, Tensor z, Tensor? bias) -> Tensor",
    _on_operator(lambda rows, z, bias: z.new_empty(z.shape[1:])),
)
sddmm = define(
    f"csr_sddmm({_PATTERN}, Tensor order, Tensor left, Tensor right) -> Tensor", _fake_sddmm
)
# Returns the extremes and their winners, as `csrc/common/operations.h` defines them.
extremum = define(
    f"csr_extremum({_PATTERN}, Tensor order, Tensor values, Tensor x, bool smallest,"
    " bool names_winners) -> (Tensor, Tensor)",
    _fake_extremum,
)
winner_spmm = define(
    f"csr_winner_spmm({_PATTERN}, Tensor order, Tensor values, Tensor winners, Tensor x) -> Tensor",
    lambda offsets, *arguments: _with_rows(arguments[-1], offsets),
)
winner_sddmm = define(
    f"csr_winner_sddmm({_PATTERN}, Tensor order, Tensor winners, Tensor left, Tensor right)"
    " -> Tensor",
    lambda *arguments: _fake_sddmm(*arguments[:4], *arguments[5:]),
)
_TERMS = "Tensor? left, Tensor right, Tensor? addend, float slope"
_GATES = "Tensor weight, Tensor scale, Tensor left, Tensor? right, Tensor? addend, float slope"
head_spmm = _walk("head_spmm", "Tensor weight, Tensor x", _fake_sums)
head_sddmm = _walk("head_sddmm", "Tensor left, Tensor right, int heads", _fake_heads)
feature_spmm = _walk("feature_spmm", "Tensor weight, Tensor x", _fake_sums)
feature_sddmm = _walk("feature_sddmm", "Tensor left, Tensor right", _fake_map)
leaky_spmm = _walk("leaky_spmm", f"Tensor weight, {_TERMS}", _fake_sums)
leaky_sddmm = _walk("leaky_sddmm", f"Tensor scale, {_TERMS}, int heads", _fake_heads)
gated_spmm = _walk("gated_spmm", _GATES, _fake_sums)
gated_sddmm = _walk("gated_sddmm", _GATES, _fake_map)
softmax_sums = _walk(
    "softmax_sums",
    "Tensor scores, bool makes_both",
    lambda *arguments: (_fake_sums(*arguments), _fake_sums(*arguments)),
    "(Tensor, Tensor)",
)
softmax_shares = _walk("softmax_shares", "Tensor scores, Tensor peaks, Tensor scales", _fake_map)
softmax_changes = _walk("softmax_changes", "Tensor shares, Tensor change, Tensor means", _fake_map)
# Returns the pattern, whether all indices are in range, and whether there may be self-loops.
# An edge_index may stand for both of its rows. Tracers see `prepare_edges` in its place.
prepare = define(
    "csr_prepare(Tensor edge_rows, Tensor edge_columns, int rows, int columns, bool transposes,"
    " bool trims, bool waits) -> (Tensor[], bool, bool)",
    None,
)
# Returns the weights in the list's order and in that of each side, and then any diagonal.
normalize = define(
    f"csr_normalize(Tensor[] pattern, Tensor? weight, bool has_loops, bool wide, {FORMULA})"
    " -> Tensor[]",
    _fake_normalize,
)
torch_internals.record_once("gcnkern::csr_normalize", library, lambda *args: args)
# The CPU's plan for features like x, whose format is in `csrc/cpu/schedule.cpp`.
schedule = define(f"csr_schedule({_OPERATOR}, Tensor x, bool searches) -> Tensor", None)
# Whether shapes, dtypes and bits agree. On a GPU that takes one kernel and one wait.
same = define("same_bits(Tensor first, Tensor second) -> bool", None)
# Zero where `gate`, or else with `relu` x itself, is not positive.
dropout = define(
    "keyed_dropout(Tensor x, Tensor? gate, Tensor key, float p, bool relu) -> Tensor",
    lambda x, *_: x.new_empty(x.shape),
)
dropout_ = define("keyed_dropout_(Tensor(a!) x, Tensor key, float p) -> ()", lambda *_: None)
# With `grad`, the gradient.
softplus = define(
    "elementwise_softplus(Tensor x, Tensor? grad, float beta, float threshold) -> Tensor",
    lambda x, *_: x.new_empty(x.shape),
)
# Returns each column's mean and variance, and moves the running ones towards them.
moments = define(
    "batch_moments(Tensor x, Tensor(a!)? running_mean, Tensor(b!)? running_var, float momentum)"
    " -> (Tensor, Tensor)",
    lambda x, *_: _two_per_feature(x),
)
_MOMENTS = "Tensor x, Tensor mean, Tensor variance, Tensor? weight"
standardize = define(
    f"standardize({_MOMENTS}, Tensor? bias, float eps) -> Tensor",
    lambda x, *_: x.new_empty(x.shape),
)
standardize_backward = define(
    f"standardize_backward(Tensor grad, {_MOMENTS}, float eps, bool training, bool to_x)"
    " -> (Tensor, Tensor, Tensor)",
    lambda _, x, *rest: (x.new_empty(x.shape if rest[-1] else (0,)), *_two_per_feature(x)),
)
# A transposed weight is [inputs, outputs].
_FORM = "int x_terms, int y_terms, bool transposed"
dense = define(
    f"dense_forward(Tensor x, Tensor weight, Tensor? bias, {_FORM}) -> Tensor",
    _fake_dense,
)
dense_backward = define(
    f"dense_backward(Tensor grad, Tensor x, Tensor weight, {_FORM},"
    " bool widens, bool to_x, bool to_weight, bool to_bias) -> (Tensor, Tensor, Tensor)",
    _fake_dense_backward,
)
# No tracer sees these two. The first gives autocast's numbers, and x in bfloat16 if it `keeps` it.
dense_rounded = define(
    "dense_rounded(Tensor x, Tensor weight, Tensor? bias, bool transposed, bool widens, bool keeps)"
    " -> (Tensor, Tensor)",
    None,
)
outruns_blas = define("dense_outruns_blas(Tensor x, int outputs) -> bool", None)
convolve = define(
    f"csr_convolve({_OPERATOR}, Tensor x, Tensor[] weights, Tensor? bias, int first) -> Tensor",
    _on_operator(lambda _, x, weights, *__: x.new_empty((*x.shape[:-1], weights[0].shape[0]))),
)
# On the transposed operator. Returns those wanted of the gradients to x, each weight and the bias.
convolve_backward = define(
    f"csr_convolve_backward({_OPERATOR}, Tensor grad, Tensor x, Tensor[] weights, int first,"
    " bool to_x, bool to_weights, bool to_bias) -> Tensor[]",
    _on_operator(_fake_convolve_backward),
)
