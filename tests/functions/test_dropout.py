"""dropout, relu_dropout and nn.Dropout against torch's, on dense and sparse input."""

import pytest
import torch
import torch.nn.functional as F
from gpu_answers import gpu_answers

import gcnkern
from gcnkern import dropout, relu_dropout
from gcnkern._backend import selection
from gcnkern._graph import reuse

DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
LAYOUTS = [torch.sparse_csr, torch.sparse_csc, torch.sparse_coo, torch.sparse_bsr]
pytestmark = pytest.mark.filterwarnings("ignore:Sparse")


def seeded(function, *args, **options):
    torch.manual_seed(3)
    return function(*args, **options)


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


def sparse(layout):
    dense = torch.randn(20, 30) * (torch.rand(20, 30) < 0.3)
    return dense.to_sparse(layout=layout, blocksize=(2, 3) if layout is torch.sparse_bsr else None)


def indices_of(x):
    if x.layout is torch.sparse_coo:
        return [x._indices()]
    if x.layout is torch.sparse_csc:
        return [x.ccol_indices(), x.row_indices()]
    return [x.crow_indices(), x.col_indices()]


@pytest.mark.parametrize("dtype", DTYPES[:2])
@pytest.mark.parametrize("p", [0.1, 0.3, 0.5, 0.9])
def test_kept_elements_have_torchs_bits(dtype, p, device):
    x = torch.randn(5000, dtype=dtype, device=device)
    ours, theirs = dropout(x, p), F.dropout(x, p)
    both = (ours != 0) & (theirs != 0)
    assert both.any() and torch.equal(ours[both], theirs[both])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("relu", [False, True])
@pytest.mark.parametrize("p", [0.5, 1])
@pytest.mark.parametrize("name", selection.cpu_backends())
def test_values_and_gradients_are_those_of_a_product_with_the_mask(name, dtype, relu, p):
    special = [float("nan"), float("inf"), -float("inf"), 0.0, -1.5, 2.5]
    x = torch.tensor(special, dtype=dtype).repeat(50).requires_grad_()
    grad = torch.randn_like(x)
    with selection.forced_backend(name):
        expected = (x.relu() if relu else x) * seeded(dropout, torch.ones_like(x), p)
        found = seeded(relu_dropout if relu else dropout, x, p)
        assert_same(found, expected)
        assert_same(torch.autograd.grad(found, x, grad), torch.autograd.grad(expected, x, grad))


def test_p_of_one_is_torchs():
    x = torch.tensor([float("nan"), float("inf"), -1.0, 2.0])
    assert_same(dropout(x, 1.0), F.dropout(x, 1.0))


@pytest.mark.parametrize("options", [{"p": 0.0}, {"training": False}])
def test_with_nothing_to_drop_x_is_returned_and_no_key_is_drawn(options):
    x, matrix = torch.randn(9), sparse(torch.sparse_csr)
    state = torch.get_rng_state()
    assert dropout(x, **options) is x and dropout(matrix, **options) is matrix
    assert torch.equal(relu_dropout(x, **options), x.relu())
    assert torch.equal(relu_dropout(matrix, **options).to_dense(), matrix.to_dense().relu())
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (2, 3, 4, 5)])
@pytest.mark.parametrize("function", [dropout, relu_dropout])
def test_any_shape(function, shape):
    x = torch.ones(shape, requires_grad=True)
    y = function(x)
    y.sum().backward()
    assert y.shape == shape and torch.equal(x.grad, y)


@pytest.mark.parametrize("view", [torch.t, lambda x: x[::2, 1:], lambda x: x[0].expand(5, -1)])
@pytest.mark.parametrize("function", [dropout, relu_dropout])
def test_strides_do_not_change_the_mask(function, view):
    x = view(torch.randn(30, 20))
    assert torch.equal(seeded(function, x), seeded(function, x.contiguous()))


def test_a_lazily_negated_view_is_read_as_negative():
    x = torch.randn(50, dtype=torch.complex64).conj().imag
    assert torch.equal(seeded(dropout, x), seeded(dropout, x.resolve_neg()))


def test_no_mask_is_saved():
    x, saved = torch.randn(1000, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        dropout(x), dropout(x * 2, inplace=True)
        y = relu_dropout(x)
    assert [t.data_ptr() for t in saved if t.numel() > 1] == [y.data_ptr()]


@pytest.mark.parametrize("view", [lambda x: x, torch.t, lambda x: x[2:5], lambda x: x[:, ::2]])
def test_in_place_matches_out_of_place_with_its_gradient(view):
    leaf = torch.randn(8, 6, requires_grad=True)
    ours, expected = leaf * 1, leaf * 1
    part = view(ours)
    assert seeded(dropout, part, 0.3, inplace=True) is part
    view(expected).copy_(seeded(dropout, view(leaf), 0.3))
    assert_same(ours, expected)
    assert_same(*(torch.autograd.grad(y.square().sum(), leaf) for y in (ours, expected)))


def test_autograd_refuses_in_place_what_it_refuses_torch():
    leaf = torch.ones(50, requires_grad=True)
    for x in (leaf, leaf[5:]):
        with pytest.raises(RuntimeError, match="leaf Variable"):
            dropout(x, inplace=True)
    assert leaf.eq(1).all()
    y = leaf.exp()
    with torch.no_grad():
        dropout(y, inplace=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("function", [dropout, relu_dropout])
def test_a_sparse_x_keeps_its_index_tensors(function, layout):
    x = sparse(layout)
    y = seeded(function, x, 0.4)
    assert (y.layout, y.shape) == (layout, x.shape)
    assert [i.data_ptr() for i in indices_of(y)] == [i.data_ptr() for i in indices_of(x)]
    assert torch.equal(y.values(), seeded(function, x.values(), 0.4))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_sparse_x_in_place(layout):
    x = sparse(layout)
    expected = seeded(dropout, x)
    assert seeded(dropout, x, inplace=True) is x
    assert torch.equal(x.values(), expected.values())


def test_repeated_entries_are_one_element():
    indices = torch.arange(100).repeat(2)[None]
    x = torch.sparse_coo_tensor(indices, torch.tensor([3.0, -1.0]).repeat_interleave(100))
    assert dropout(x).to_dense().unique().tolist() == [0, 4]
    overwritten = x.clone()
    assert dropout(overwritten, inplace=True) is overwritten
    assert overwritten.to_dense().unique().tolist() == [0, 4]
    assert relu_dropout(x).to_dense().unique().tolist() == [0, 4]
    assert relu_dropout(x, training=False).to_dense().unique().tolist() == [2]


def test_unsorted_indices_are_shared_until_one_repeats():
    indices = torch.randperm(200).expand(2, -1).contiguous()
    x = torch.sparse_coo_tensor(indices, torch.ones(200))
    assert dropout(x)._indices().data_ptr() == indices.data_ptr()
    indices.data[:, 100:] = indices[:, :100]
    assert dropout(x).to_dense().unique().tolist() == [0, 4]


@pytest.mark.parametrize("layout", [torch.sparse_csr, torch.sparse_coo])
@pytest.mark.parametrize("function", [dropout, relu_dropout])
def test_gradients_reach_sparse_values(function, layout):
    x = sparse(layout).requires_grad_()
    y = function(x)
    y.values().sum().backward()
    assert torch.equal(x.grad.to_dense(), 2.0 * (y.detach().to_dense() != 0))


@pytest.mark.parametrize("layout", LAYOUTS[:3])
def test_a_layer_prepares_dropped_features_once(layout, monkeypatch):
    x, layer, prepared = sparse(layout), gcnkern.GCNConv(30, 4), []
    edges, prepare = torch.randint(20, (2, 50)), reuse.prepare
    monkeypatch.setattr(reuse, "prepare", lambda *args: prepared.append(args[2]) or prepare(*args))
    for _ in range(3):
        dropped = dropout(x)
        torch.testing.assert_close(layer(dropped, edges), layer(dropped.to_dense(), edges))
    assert prepared.count("x") == 1


@pytest.mark.parametrize("elsewhere", [gpu_answers, lambda: selection.forced_backend("torch")])
def test_other_devices_get_torchs_dropout(elsewhere):
    x = torch.randn(200)
    with elsewhere():
        assert torch.equal(seeded(dropout, x, 0.3), seeded(F.dropout, x, 0.3))
        assert torch.equal(seeded(relu_dropout, x, 0.3), seeded(F.dropout, x.relu(), 0.3))
        assert torch.equal(seeded(dropout, x.clone(), inplace=True), seeded(F.dropout, x))


def test_subclasses_and_nested_tensors_get_torchs_dropout():
    class Tagged(torch.Tensor):
        pass

    x = torch.randn(200).as_subclass(Tagged)
    assert type(dropout(x)) is Tagged and torch.equal(seeded(dropout, x), seeded(F.dropout, x))
    nested = torch.nested.nested_tensor([torch.ones(20, 3), torch.ones(9, 3)], layout=torch.jagged)
    assert torch.equal(seeded(dropout, nested).values(), seeded(F.dropout, nested).values())


def test_the_module_is_torchs_with_our_function():
    module, x = gcnkern.nn.Dropout(0.3, inplace=True), torch.randn(100)
    assert isinstance(module, torch.nn.Dropout)
    assert repr(module) == repr(torch.nn.Dropout(0.3, inplace=True))
    expected = seeded(dropout, x, 0.3)
    assert seeded(module, x) is x and torch.equal(x, expected)
    assert torch.equal(module.eval()(x), expected)


@pytest.mark.parametrize("function", [dropout, relu_dropout])
def test_bad_arguments_are_named(function):
    for p in (-0.1, 1.5, float("nan")):
        with pytest.raises(ValueError, match=f"between 0 and 1, but got {p}"):
            function(torch.ones(3), p, training=False)
    with pytest.raises(TypeError, match="x must be a torch.Tensor, got list"):
        function([1.0])
    with pytest.raises(TypeError, match="x must be float16.*got torch.int64"):
        function(torch.arange(3))


def test_a_sparse_x_that_learns_is_not_overwritten():
    with pytest.raises(ValueError, match="sparse x that requires gradients"):
        dropout(sparse(torch.sparse_csr).requires_grad_(), inplace=True)


@pytest.mark.parametrize("traced_in_training", [True, False])
def test_an_fx_trace_of_the_module_follows_train_and_eval(traced_in_training):
    model = torch.nn.Sequential(gcnkern.nn.Dropout(0.5)).train(traced_in_training)
    traced, x = torch.fx.symbolic_trace(model), torch.ones(200)
    assert torch.equal(traced.eval()(x), x)
    assert traced.train()(x).unique().tolist() == [0, 2]
