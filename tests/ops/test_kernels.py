"""The products and recurrences against the SciPy reference, on every back end and dtype.

Small random problems are held to a rounding bound for each element. Sweeps and large problems use
small integers, on which every dtype and every order of summation must give the exact result.
"""

import functools
import math

import numpy as np
import pytest
import torch
from random_matrices import DTYPES, Matrix, as_array, dtype_name, random_matrix

import gcnkern
from gcnkern import Graph, reference
from gcnkern._backend import selection
from gcnkern._graph.graph import matrix_of
from gcnkern._ops import products, recurrences

pytest.importorskip("hypothesis")

from hypothesis import given, settings  # noqa: E402
from hypothesis import strategies as st  # noqa: E402

NATIVE_BACKENDS = [*selection.cpu_backends(), "emulated", *["cuda"] * torch.cuda.is_available()]

every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)
few_examples = settings(max_examples=8)


def accumulator(dtype):
    return torch.promote_types(dtype, torch.float32)


# Random problems

LAYOUTS = ["packed", "misaligned", "padded", "strided", "transposed", "node-major", "expanded"]
VECTOR_EDGES = sorted({2**power + step for power in range(9) for step in (-1, 0, 1)})

seeds = st.integers(0, 2**32 - 1)
widths = st.sampled_from(VECTOR_EDGES[::-1]) | st.integers(0, 300)
batches = st.sampled_from([(), (), (), (1,), (2,), (3,), (2, 3), (2, 1, 2), (0,)])
many_signals = st.tuples(st.tuples(st.integers(4, 70)), st.integers(1, 9))
signal_shapes = st.tuples(batches, widths) | many_signals
node_counts = st.sampled_from([23, 9, 40, 17, 33, 5, 2, 1, 0])
factors = st.sampled_from([-0.75, 1.0, 2.0, -1.0, 0.3, 0.0])


@st.composite
def matrices(draw, square):
    """Signed weights, with the magnitudes in each row summing to less than 1."""
    rng = np.random.default_rng(draw(seeds))
    height = draw(node_counts)
    shape = (height, height if square or draw(st.booleans()) else draw(node_counts))
    edges = height * draw(st.sampled_from([3, 1, 10, 0]))
    matrix = random_matrix(rng, shape, edges, hub=draw(st.sampled_from([0, 0, 150])))
    totals = np.bincount(matrix.rows, matrix.weights, height)[matrix.rows]
    signs = rng.choice([-0.5, 0.5], len(totals))
    diagonal = rng.uniform(-0.3, 0.3, height) if shape[1] == height else None
    return matrix._replace(
        weights=signs * matrix.weights / totals,
        diagonal=None if draw(st.booleans()) else diagonal,
    )


def random_view(shape, dtype, device, layout, generator):
    def fresh(*sizes):
        return torch.randn(sizes, generator=generator, dtype=torch.float64).to(device, dtype)

    *batch, nodes, width = shape
    if layout == "misaligned":
        return fresh(math.prod(shape) + 1)[1:].view(shape)
    if layout == "padded":
        return fresh(*batch, nodes + 1, width + 3)[..., 1:, 3:]
    if layout == "strided":
        return fresh(*batch, 2 * nodes, 2 * width)[..., ::2, ::2]
    if layout == "transposed":
        return fresh(*shape[::-1]).permute(*reversed(range(len(shape))))
    if layout == "node-major":
        return fresh(nodes, *batch, width).movedim(0, -2)
    if layout == "expanded":
        dim = int(torch.randint(len(shape), (), generator=generator))
        return fresh(*shape[:dim], 1, *shape[dim + 1 :]).expand(shape)
    return fresh(*shape)


def draw_tensor(data, shape, dtype, device):
    generator = torch.Generator().manual_seed(data.draw(seeds))
    return random_view(shape, dtype, device, data.draw(st.sampled_from(LAYOUTS)), generator)


def draw_features(data, nodes, dtype, device, terms=()):
    batch, width = data.draw(signal_shapes)
    return draw_tensor(data, (*terms, *batch, nodes, width), dtype, device)


def draw_vector(data, size, dtype, device):
    return draw_tensor(data, (size, 1), accumulator(dtype), device)[:, 0]


class Rounding:
    """Bounds, element by element, the error of fused steps that store their results in `dtype`."""

    def __init__(self, matrix, dtype):
        coo = matrix.coo()
        coo.data = np.abs(coo.data)
        self.magnitudes = coo.tocsr()
        # One rounding for each entry of the row, and a few for the weights and the epilogue.
        roundings = np.bincount(coo.row, minlength=matrix.shape[0])[:, None] + 8
        self.summing = roundings * torch.finfo(accumulator(dtype)).eps
        self.storing = torch.finfo(dtype).eps / 2
        self.underflow = torch.finfo(dtype).tiny * torch.finfo(dtype).eps

    def spread(self, values):
        return reference.spmm(self.magnitudes, np.abs(values))

    def step(self, result, term_sizes, inherited=0.0):
        error = inherited + self.summing * (term_sizes + inherited)
        return error + self.storing * (np.abs(result) + error) + self.underflow

    def of_basis(self, terms):
        errors = [np.zeros_like(terms[0])]
        for k in range(1, len(terms)):
            older, its_error = (np.abs(terms[k - 2]), errors[k - 2]) if k > 1 else (0.0, 0.0)
            sizes = min(k, 2) * self.spread(terms[k - 1]) + older
            inherited = min(k, 2) * self.spread(errors[k - 1]) + its_error
            errors.append(self.step(terms[k], sizes, inherited))
        return np.stack(errors)

    def of_sum(self, addends, bias=0.0):
        """For the sum of T_k addends[k], whose partial sums are at most those of the magnitudes."""
        size = older_size = error = older_error = np.zeros_like(addends[0])
        for k in reversed(range(len(addends))):
            factor, shift = (1, np.abs(bias)) if k == 0 else (2, 0.0)
            sizes = np.abs(addends[k]) + factor * self.spread(size) + older_size + shift
            # The fallback stores each addend before it adds it.
            stored = self.storing * np.abs(addends[k]) + self.underflow
            inherited = factor * self.spread(error) + older_error + stored
            size, older_size = sizes, size
            error, older_error = self.step(sizes, sizes, inherited), error
        return error


def assert_within(actual, expected, bound, dtype):
    assert (actual.shape, actual.dtype) == (expected.shape, dtype)
    wrong = ~(np.abs(as_array(actual) - expected) <= bound)
    assert not wrong.any(), f"{wrong.sum()} wrong elements, the first at {np.argwhere(wrong)[0]}"


def sum_of_terms(sparse, addends):
    return sum(reference.chebyshev_basis(sparse, z, k + 1)[k] for k, z in enumerate(addends))


def edge_dots(matrix, left, right):
    products = left[..., matrix.rows, :] * right[..., matrix.columns, :]
    return products.sum((*range(left.ndim - 2), -1))


@every_dtype
@few_examples
@given(matrix=matrices(square=False), data=st.data())
def test_spmm(backend, dtype, matrix, data):
    x = draw_features(data, matrix.shape[1], dtype, backend)
    before, rounding = as_array(x.clone()), Rounding(matrix, dtype)
    expected = reference.spmm(matrix.coo(), before)
    bound = rounding.step(expected, rounding.spread(before))
    assert_within(gcnkern.spmm(matrix.graph(backend), x), expected, bound, dtype)
    assert np.array_equal(as_array(x), before)


@every_dtype
@few_examples
@given(matrix=matrices(square=False), alpha=factors, beta=factors, gamma=factors, data=st.data())
def test_fused_step(backend, dtype, matrix, alpha, beta, gamma, data):
    x = draw_features(data, matrix.shape[1], dtype, backend)
    shape = (*x.shape[:-2], matrix.shape[0], x.shape[-1])
    operands = [draw_tensor(data, shape, dtype, backend) for _ in "pq"]
    operands.append(draw_vector(data, shape[-1], dtype, backend))
    operands = [None if data.draw(st.booleans()) else operand for operand in operands]
    addends = [
        factor * as_array(operand)
        for factor, operand in zip((beta, gamma, 1), operands, strict=True)
        if operand is not None
    ]
    expected = alpha * reference.spmm(matrix.coo(), as_array(x)) + sum(addends)
    rounding = Rounding(matrix, dtype)
    sizes = abs(alpha) * rounding.spread(as_array(x)) + sum(map(np.abs, addends))
    operator = matrix_of(matrix.graph(backend)).operator_in(accumulator(dtype))
    actual = products.spmm(operator, x, *operands, alpha, beta, gamma)
    assert_within(actual, expected, rounding.step(expected, sizes), dtype)


@every_dtype
@few_examples
@given(matrix=matrices(square=False), data=st.data())
def test_sampled_product(backend, dtype, matrix, data):
    right = draw_features(data, matrix.shape[1], dtype, backend)
    *batch, _, width = right.shape
    left = draw_tensor(data, (*batch, matrix.shape[0], width), dtype, backend)
    actual = products.sddmm(matrix.graph(backend)._matrix.own.pattern, left, right)
    left, right = as_array(left), as_array(right)
    unit = math.prod(batch) * width * torch.finfo(accumulator(dtype)).eps
    bound = unit * edge_dots(matrix, np.abs(left), np.abs(right))
    assert_within(actual, edge_dots(matrix, left, right), bound, accumulator(dtype))


@every_dtype
@few_examples
@given(matrix=matrices(square=True), count=st.sampled_from([5, 4, 3, 2, 6, 1]), data=st.data())
def test_basis(backend, dtype, matrix, count, data):
    x, graph = draw_features(data, matrix.shape[0], dtype, backend), matrix.graph(backend)
    expected = reference.chebyshev_basis(matrix.coo(), as_array(x), count)
    bound = Rounding(matrix, dtype).of_basis(expected)
    assert_within(gcnkern.chebyshev_basis(graph, x, count), expected, bound, dtype)
    if count > 1:
        interleaved = recurrences.basis(
            matrix_of(graph).operator_in(accumulator(dtype)), x, count, True
        )
        assert_within(interleaved, expected, bound, dtype)
        assert interleaved.movedim(0, -2).is_contiguous()


@every_dtype
@few_examples
@given(matrix=matrices(square=True), count=st.sampled_from([5, 4, 3, 2, 6, 1]), data=st.data())
def test_filter(backend, dtype, matrix, count, data):
    x = draw_features(data, matrix.shape[0], dtype, backend)
    coefficients = draw_vector(data, count, dtype, backend)
    expected = reference.chebyshev_filter(matrix.coo(), as_array(x), as_array(coefficients))
    bound = Rounding(matrix, dtype).of_sum(np.multiply.outer(as_array(coefficients), as_array(x)))
    actual = gcnkern.chebyshev_filter(matrix.graph(backend), x, coefficients)
    assert_within(actual, expected, bound, dtype)


@every_dtype
@few_examples
@given(matrix=matrices(square=True), count=st.sampled_from([5, 4, 3, 2]), data=st.data())
def test_clenshaw(backend, dtype, matrix, count, data):
    z = draw_features(data, matrix.shape[0], dtype, backend, terms=(count,))
    if data.draw(st.booleans()):
        z = z.movedim(0, -2).contiguous().movedim(-2, 0)
    bias = None if data.draw(st.booleans()) else draw_vector(data, z.shape[-1], dtype, backend)
    addends, shift = as_array(z.clone()), 0.0 if bias is None else as_array(bias)
    operator = matrix_of(matrix.graph(backend)).operator_in(accumulator(dtype))
    actual = recurrences.clenshaw(operator, z, bias, False)
    bound = Rounding(matrix, dtype).of_sum(addends, shift)
    assert_within(actual, sum_of_terms(matrix.coo(), addends) + shift, bound, dtype)
    assert np.array_equal(as_array(z), addends)


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=dtype_name)
def test_long_recurrences_follow_the_cosines(backend, dtype):
    """A wave on a ring is an eigenvector, which T_k multiplies by cos(k * its angle)."""
    nodes, count = 64, 80
    ring = torch.arange(nodes)
    edges = torch.stack([ring.repeat(2), torch.cat([ring.roll(1), ring.roll(-1)])])
    graph = Graph.from_edge_index(edges, torch.full((2 * nodes,), 0.5)).to(backend)
    angles = 2 * np.pi * np.arange(19) / nodes
    waves = np.cos(np.outer(np.arange(nodes), angles))
    terms = np.cos(np.outer(np.arange(count), angles))[:, None] * waves
    x = torch.tensor(waves, dtype=dtype, device=backend)
    # Each step's rounding grows at most linearly through the steps that follow it.
    bound = count**2 * torch.finfo(dtype).eps
    assert_within(gcnkern.chebyshev_basis(graph, x, count), terms, bound, dtype)
    coefficients = 0.8 ** np.arange(count)
    filtered = gcnkern.chebyshev_filter(graph, x, coefficients)
    assert_within(filtered, np.tensordot(coefficients, terms, 1), bound, dtype)


@pytest.mark.parametrize(
    "coefficients",
    [(0, 1, 2), range(3), np.arange(2.0, -1, -1)[::-1], torch.arange(3), [0, np.int8(1), 2.0]],
    ids=lambda value: type(value).__name__,
)
def test_coefficients_are_any_sequence(coefficients):
    graph = Graph.from_edge_index(torch.tensor([[0], [0]]), torch.tensor([3.0]))
    assert gcnkern.chebyshev_filter(graph, torch.ones(1, 1), coefficients) == 3 + 2 * 17


# Exact problems

COEFFICIENTS = [1.0, -1.0, 0.0, 1.0, -1.0]


def exact_matrix(rng, nodes, hub):
    """The magnitudes in a row sum to at most 2, once pairs of opposite duplicates have cancelled.

    So five terms of a recurrence on -1, 0 and 1 stay within the 256 that bfloat16 counts to.
    """
    pairs = random_matrix(rng, (nodes, nodes), nodes, hub)
    diagonal = rng.integers(-1, 2, nodes).astype(float)
    net_rows = np.repeat(np.arange(nodes), rng.choice([0, 1, 1, 1], nodes) * (1 + (diagonal == 0)))
    sizes = rng.integers(1, 4, len(pairs.rows))
    rows = np.concatenate([pairs.rows, pairs.rows, net_rows])
    columns = np.concatenate([pairs.columns, pairs.columns, rng.integers(0, nodes, len(net_rows))])
    weights = np.concatenate([sizes, -sizes, rng.choice([-1.0, 1.0], len(net_rows))])
    order = rng.permutation(len(rows))
    return Matrix((nodes, nodes), rows[order], columns[order], weights[order], diagonal)


class ExactProblem:
    def __init__(self, shape, hub):
        rng = np.random.default_rng(0)
        self.matrix = exact_matrix(rng, shape[-2], hub)
        self.graph, sparse = self.matrix.graph(), self.matrix.coo().tocsr()
        z = rng.integers(-1, 2, (len(COEFFICIENTS), *shape), dtype=np.int8)
        bias = rng.integers(-9, 10, shape[-1])
        self.z, self.bias = torch.from_numpy(z), torch.from_numpy(bias)
        terms = reference.chebyshev_basis(sparse, z[0], len(z))
        expected = {
            "spmm": terms[1],
            "step": 2 * terms[1] - 3 * z[1] + 5 * z[2] + bias,
            "basis": terms,
            "filter": np.tensordot(COEFFICIENTS, terms, 1),
            "clenshaw": sum_of_terms(sparse, z) + bias,
        }
        self.expected = {name: torch.from_numpy(y).short() for name, y in expected.items()}
        self.expected["interleaved"] = self.expected["basis"]
        self.products = torch.from_numpy(
            z[1][..., self.matrix.rows, :] * z[0][..., self.matrix.columns, :]
        )

    def check(self, z, width=None):
        """Runs every form on `z`, which holds the first `width` columns of the problem's."""
        graph, sums = self.graph.to(z.device), accumulator(z.dtype)
        operator, bias = matrix_of(graph).operator_in(sums), self.bias[:width].to(z.device, sums)
        # As a copy, x ends where its allocation does, so a sanitizer sees any read past it.
        x = z[0].clone() if z.is_contiguous() else z[0]
        forms = {
            "spmm": lambda: gcnkern.spmm(graph, x),
            "step": lambda: products.spmm(operator, x, z[1], z[2], bias, 2.0, -3.0, 5.0),
            "basis": lambda: gcnkern.chebyshev_basis(graph, x, len(z)),
            "interleaved": lambda: recurrences.basis(operator, x, len(z), True),
            "filter": lambda: gcnkern.chebyshev_filter(graph, x, COEFFICIENTS),
            "clenshaw": lambda: recurrences.clenshaw(operator, z, bias, False),
        }
        for name, form in forms.items():
            expected = self.expected[name][..., :width].to(z.device, z.dtype)
            assert torch.equal(form(), expected), f"{name} is wrong for {list(x.shape)}"
        dots = self.products[..., :width].numpy().sum((*range(x.dim() - 2), -1))
        actual = products.sddmm(operator.pattern, z[1], x).cpu().numpy()
        assert np.array_equal(actual, dots), f"sddmm is wrong for {list(x.shape)}"


exact_problem = functools.cache(ExactProblem)


@pytest.fixture(scope="module", autouse=True)
def forget_exact_problems():
    yield
    exact_problem.cache_clear()


@every_dtype
def test_every_width(backend, dtype):
    problem = exact_problem((11, 300), hub=6)
    # Every third width still meets every length of a vector's tail.
    sweep = range(0, 301, 1 if dtype is torch.float32 else 3)
    for width in VECTOR_EDGES if gcnkern.backend(backend) == "torch" else {*sweep, *VECTOR_EDGES}:
        problem.check(problem.z[..., :width].to(backend, dtype).contiguous(), width)


@every_dtype
def test_several_of_the_widest_tile_and_a_remainder(backend, dtype):
    problem = exact_problem((11, 2 * 256 + 131), hub=6)
    problem.check(problem.z.to(backend, dtype))


@every_dtype
@pytest.mark.parametrize("layout", LAYOUTS[1:-1])
def test_every_layout(backend, dtype, layout):
    problem = exact_problem((2, 3, 11, 37), hub=6)
    for width in (1, 3, 16, 37):
        z = problem.z[..., :width]
        problem.check(random_view(z.shape, dtype, backend, layout, None).copy_(z), width)


# Enough work for several threads, and operands that outgrow a core's cache in each direction.
LARGE = {
    "tall": ((31_003, 35), [torch.float32, torch.bfloat16]),
    "narrow": ((90_001, 3), [torch.float32]),
    "wide": ((601, 523), [torch.float32, torch.float64]),
    "few-signals": ((3, 2_503, 24), [torch.float32, torch.float16]),
    "narrow-signals": ((67, 701, 2), DTYPES),
    "scalar-signals": ((130, 387, 1), DTYPES),
}


@pytest.mark.parametrize("size", LARGE)
@pytest.mark.parametrize("backend", NATIVE_BACKENDS, indirect=True)
def test_large_problems(backend, emulated, size, set_threads):
    (*batch, nodes, width), dtypes = LARGE[size]
    problem = exact_problem((*batch, nodes // 32 if emulated else nodes, width), hub=1_200)
    set_threads(2)
    for dtype in dtypes:
        problem.check(problem.z.to(backend, dtype))


@every_dtype
@pytest.mark.parametrize("far", [0, 1, 2], ids=["terms", "signals", "nodes"])
def test_offsets_past_32_bits(backend, dtype, far, tmp_path):
    problem = exact_problem((3, 11, 21), hub=6)
    shape, strides = problem.z.shape, list(problem.z.stride())
    strides[far] = 2**31 // (shape[far] - 1) + 10_000
    size = 1 + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
    if backend.type == "cpu":
        # A file with holes, of which only the pages that are touched ever exist.
        buffer = torch.from_file(str(tmp_path / "holes"), shared=True, size=size, dtype=dtype)
        (tmp_path / "holes").unlink()
    elif torch.cuda.mem_get_info()[0] > 2 * size * dtype.itemsize:
        buffer = torch.empty(size, dtype=dtype, device=backend)
    else:
        pytest.skip("the GPU has too little free memory")
    problem.check(buffer.as_strided(shape, strides).copy_(problem.z))


# Special values


@every_dtype
@pytest.mark.parametrize("shape", [(0, 0), (0, 3), (3, 0), (3, 3)])
def test_no_edges(backend, dtype, shape):
    graph = random_matrix(np.random.default_rng(0), shape, 0).graph(backend)
    x = torch.randn(2, shape[1], 5).to(backend, dtype)
    assert torch.equal(gcnkern.spmm(graph, x), x.new_zeros(2, shape[0], 5))
    if shape[0] == shape[1]:
        assert torch.equal(gcnkern.chebyshev_basis(graph, x, 3), torch.stack([x, 0 * x, -x]))
        assert torch.equal(gcnkern.chebyshev_filter(graph, x, [2, 7, 1]), x)


@every_dtype
@pytest.mark.parametrize("poison", [math.inf, math.nan])
def test_infinities_and_nans_reach_only_their_neighbours(backend, dtype, poison):
    matrix = random_matrix(np.random.default_rng(1), (40, 40), 60)
    graph, sparse = matrix.graph(backend), matrix.coo()
    for batch, width in [(1, 1), (2, 3), (17, 1), (9, 2), (1, 17), (2, 70)]:
        # Poison surrounds the view as well, where a vector that runs over would pick it up.
        padded = torch.full((batch, 42, width + 2), poison, dtype=dtype, device=backend)
        view = padded[:, 1:-1, 1:-1].copy_(torch.rand(batch, 40, width) + 0.5)
        view[0, 0, 0] = view[-1, -1, -1] = view[0, matrix.columns[0], width // 2] = poison
        values = as_array(view)
        with np.errstate(invalid="ignore"):
            terms = reference.chebyshev_basis(sparse, values, 3)
            expected = [terms[1], terms, terms.sum(0), edge_dots(matrix, values, values)]
        for x in (view, view.contiguous()):
            actual = [
                gcnkern.spmm(graph, x),
                gcnkern.chebyshev_basis(graph, x, 3),
                gcnkern.chebyshev_filter(graph, x, [1, 1, 1]),
                products.sddmm(graph._matrix.own.pattern, x, x),
            ]
            for ours, theirs in zip(actual, expected, strict=True):
                assert np.array_equal(np.isfinite(as_array(ours)), np.isfinite(theirs))
            assert np.array_equal(np.isnan(as_array(actual[0])), np.isnan(terms[1]))


@pytest.mark.parametrize("dtype", DTYPES[2:], ids=dtype_name)
@pytest.mark.parametrize("weight", [1.0, 1.5, 0.3])
def test_half_types_round_as_torch_does(backend, dtype, weight):
    """Over every bit pattern, which takes in ties, overflow and float16's subnormal numbers."""
    x = torch.arange(-(2**15), 2**15).short().view(dtype).view(-1, 32).to(backend)
    if dtype is torch.bfloat16:
        x = x.masked_fill(x.abs() < 1e-36, 0)  # hardware may flush float32's subnormal numbers
    loops = torch.arange(len(x)).expand(2, -1)
    graph = Graph.from_edge_index(loops, torch.full((len(x),), weight)).to(backend)
    actual, expected = gcnkern.spmm(graph, x), (x.float() * weight).to(dtype)
    assert ((actual == expected) | (actual.isnan() & expected.isnan())).all()


# Repeatability

THREAD_COUNTS = (1, 2, 3, 8)


def assert_repeats(compute, set_threads, emulated):
    set_threads(THREAD_COUNTS[0])
    first = compute()
    for threads in THREAD_COUNTS[-1:] if emulated else THREAD_COUNTS[1:]:
        set_threads(threads)
        for name, result in compute().items():
            assert torch.equal(result, first[name]), f"{name} changes on {threads} threads"


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((3_001, 37), torch.float32),
        ((3_001, 19), torch.float64),
        ((301, 290), torch.bfloat16),
        ((3, 1_501, 20), torch.float16),
        ((26, 701, 1), torch.float32),
        ((6, 901, 5), torch.float32),
    ],
    ids=str,
)
@pytest.mark.parametrize("backend", NATIVE_BACKENDS, indirect=True)
def test_products_repeat_on_any_thread_count(backend, emulated, shape, dtype, set_threads):
    shape = (*shape[:-2], shape[-2] // 16, shape[-1]) if emulated else shape
    matrix = random_matrix(np.random.default_rng(2), (shape[-2],) * 2, 6 * shape[-2], hub=1_500)
    graph = gcnkern.scaled_laplacian(matrix.graph(backend), "rw", 1.9)
    operator = matrix_of(graph).operator_in(accumulator(dtype))
    z = torch.randn(4, *shape).to(backend, dtype)

    def compute():
        return {
            "spmm": gcnkern.spmm(graph, z[0]),
            "basis": gcnkern.chebyshev_basis(graph, z[0], 4),
            "filter": gcnkern.chebyshev_filter(graph, z[0], [0.3, -0.7, 0.2, 0.9]),
            "clenshaw": recurrences.clenshaw(operator, z, None, False),
            "sddmm": products.sddmm(operator.pattern, z[0], z[1]),
        }

    assert_repeats(compute, set_threads, emulated)


@pytest.mark.parametrize("normalization", ["gcn", "rw", None])
def test_normalisers_and_gradients_repeat_on_any_thread_count(
    device, emulated, normalization, set_threads
):
    # Past 32,768 elements torch splits its own loops among the threads.
    nodes = 1_001 if emulated else 40_001
    matrix = random_matrix(np.random.default_rng(3), (nodes, nodes), nodes, hub=3_000)
    edge_index, grad = matrix.edge_index(device), torch.randn(nodes, 2, device=device)
    leaves = {
        "weight": torch.tensor(matrix.weights, dtype=torch.float32),
        "x": torch.randn(nodes, 2),
        "coefficients": torch.randn(3),
        "lambda_max": torch.tensor(1.7),
    }
    leaves = {name: leaf.to(device).requires_grad_() for name, leaf in leaves.items()}

    def compute():
        graph = Graph.from_edge_index(edge_index, leaves["weight"], nodes)
        if normalization == "gcn":
            graph = gcnkern.gcn_normalize(graph)
        else:
            given = None if normalization is None else leaves["lambda_max"]
            graph = gcnkern.scaled_laplacian(graph, normalization, given)
        y = gcnkern.chebyshev_filter(graph, leaves["x"], leaves["coefficients"])
        grads = torch.autograd.grad((y * grad).sum(), list(leaves.values()), materialize_grads=True)
        return {"y": y, **dict(zip(leaves, grads, strict=True))}

    assert_repeats(compute, set_threads, emulated)


@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64], ids=dtype_name)
def test_sorting_is_stable_on_any_thread_count(device, emulated, index_dtype, set_threads):
    entries = 20_000 if emulated else 240_000
    matrix = random_matrix(np.random.default_rng(4), (5_000, 5_000), entries, hub=3_000)
    order = np.argsort(matrix.rows, kind="stable")
    offsets = np.searchsorted(matrix.rows[order], np.arange(5_001))
    for threads in THREAD_COUNTS:
        set_threads(threads)
        graph = Graph.from_edge_index(matrix.edge_index(device).to(index_dtype), num_nodes=5_000)
        csr = graph._matrix.own.pattern.by_row
        assert np.array_equal(csr.order.cpu(), order)
        assert np.array_equal(csr.offsets.cpu(), offsets)
        assert np.array_equal(csr.columns.cpu(), matrix.columns[order])


@pytest.mark.parametrize("instruction_set", selection.cpu_backends()[:2])
@pytest.mark.parametrize(
    ("width", "dtype"), [(16, torch.float32), (272, torch.float32), (40, torch.float64)], ids=str
)
def test_an_output_that_is_written_past_the_cache(instruction_set, width, dtype):
    nodes = 2**24 // (width * dtype.itemsize) + 1
    senders, x = torch.randperm(nodes), torch.randn(nodes, width, dtype=dtype)
    graph = Graph.from_edge_index(torch.stack([senders, torch.arange(nodes)]))
    with selection.forced_backend(instruction_set):
        assert torch.equal(gcnkern.spmm(graph, x), x[senders])


def test_wide_scattered_rows_beyond_the_last_cache():
    nodes, width = 2**15, 288
    first, second, third = senders = torch.randint(nodes, (3, nodes))
    edges = torch.stack([senders.repeat(4, 1).flatten(), torch.arange(nodes).repeat(12)])
    x = torch.randint(100, (nodes, width), dtype=torch.float32)
    y = gcnkern.spmm(Graph.from_edge_index(edges), x)
    assert torch.equal(y, 4 * (x[first] + x[second] + x[third]))


@pytest.mark.parametrize("instruction_set", selection.cpu_backends())
@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)
@pytest.mark.parametrize("width", [64, 192])
def test_threads_with_columns_of_their_own_give_the_same_bits(
    instruction_set, dtype, width, set_threads
):
    matrix = random_matrix(np.random.default_rng(5), (300, 300), 2000, hub=1100)
    graph, x = (
        gcnkern.scaled_laplacian(matrix.graph()),
        torch.randn(300, width + 3).to(dtype)[:, 3:],
    )
    operator, results = matrix_of(graph).operator_in(accumulator(dtype)), []
    for threads in (1, 2, 3, 6):
        set_threads(threads)
        with selection.forced_backend(instruction_set):
            stacks = [
                recurrences.basis(operator, x, 5, interleaved) for interleaved in (False, True)
            ]
            sums = [recurrences.clenshaw(operator, stack, None, False) for stack in stacks]
            results.append([*stacks, *sums, gcnkern.chebyshev_filter(graph, x, [1, -2, 3, 1, 2])])
    torch.testing.assert_close(results[1:], [results[0]] * 3, rtol=0, atol=0)
