"""A model and its Dropout modules keep their type, and can be copied and changed as before."""

import copy
import functools
import gc
import io
import pickle
import types
import weakref
from unittest import mock

import pytest
import torch
from layer_cases import assert_close
from scope_cases import Net, seeded, verdicts
from torch.nn.utils import parametrize

import gcnkern
from gcnkern import accelerate

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore:Sparse")
X = torch.linspace(-1, 1, 600 * 64).view(-1, 64)


def saved_and_loaded(module):
    torch.save(module, buffer := io.BytesIO())
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)


def replica(module):
    """As DataParallel makes one, which takes a GPU."""
    twin = module._replicate_for_data_parallel()
    for name, parameter in module._parameters.items():
        setattr(twin, name, parameter.detach().clone())
    return twin


COPIES = [
    copy.copy,
    copy.deepcopy,
    saved_and_loaded,
    lambda module: pickle.loads(pickle.dumps(module, 0)),
    replica,
]


@pytest.fixture
def dropout():
    return accelerate(torch.nn.Dropout(0.3), dropout=True)


@pytest.fixture
def linear():
    return accelerate(torch.nn.Linear(64, 8))


def test_dropout_is_converted_on_request():
    class Mine(torch.nn.Dropout):
        pass

    model = torch.nn.Sequential(torch.nn.Dropout(0.3, inplace=True), Mine(0.3))
    theirs, ours = seeded(torch.nn.Dropout(0.3), X), seeded(gcnkern.dropout, X, 0.3)
    assert torch.equal(seeded(accelerate(model)[0], X.clone()), theirs)
    accelerate(model, dropout=True)
    assert [type(module) for module in model[:2]] == [torch.nn.Dropout, Mine]
    assert seeded(model[0], x := X.clone()) is x and torch.equal(x, ours)
    assert torch.equal(seeded(model[1], X), theirs)


@pytest.mark.parametrize("duplicate", COPIES)
def test_a_copy_of_dropout_has_its_own_mode(dropout, duplicate):
    twin = duplicate(dropout)
    dropout.eval()
    assert type(twin) is torch.nn.Dropout and dropout(X) is X
    assert torch.equal(seeded(twin, X), seeded(gcnkern.dropout, X, 0.3))


@pytest.mark.parametrize("duplicate", COPIES)
def test_a_copy_of_linear_has_its_own_weights(linear, duplicate):
    twin = duplicate(linear)
    twin._parameters = dict(twin._parameters)  # which a shallow copy shares
    twin.weight = torch.nn.Parameter(2 * linear.weight.detach())
    for module in (twin, linear):
        assert type(module) is torch.nn.Linear
        assert_close(module(X), X @ module.weight.t() + module.bias)
        assert "F.linear" in verdicts(module)


def test_a_parametrized_linear_and_its_copy(linear):
    parametrize.register_parametrization(linear, "weight", torch.nn.Tanh())
    twin = copy.deepcopy(linear)
    torch.nn.init.ones_(linear.parametrizations.weight.original)
    for module in (twin, linear):
        assert_close(module(X), X @ module.weight.t() + module.bias)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_a_copy_of_a_model_has_its_own_methods_and_dropout(duplicate):
    net, x = accelerate(Net(), dropout=True), X
    twin, block = duplicate((net, net.block))
    expected = seeded(net.block, x)
    torch.nn.init.zeros_(net.first.weight)
    assert torch.equal(seeded(twin.block, x), expected) and torch.equal(seeded(block, x), expected)
    assert type(twin) is Net and verdicts(twin)["F.dropout"] == "yes"
    assert list(twin.state_dict()) == list(Net().state_dict())


def test_a_pickled_model_from_fx():
    model = accelerate(torch.fx.symbolic_trace(torch.nn.Sequential(torch.nn.Linear(64, 8))))
    assert torch.equal(saved_and_loaded(model)(X), model(X))


def test_a_dropped_model_is_freed_at_once():
    gc.disable()
    try:
        weight = weakref.ref(accelerate(Net()).first.weight)
        assert weight() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("trace", [torch.fx.symbolic_trace, torch.jit.script])
def test_a_traced_model_follows_the_mode(dropout, trace):
    model = trace(torch.nn.Sequential(dropout))
    assert 0.25 < (model(X) == 0).float().mean() < 0.35
    assert torch.equal(model.eval()(X), X)
    assert torch.equal(seeded(dropout.train(), X), seeded(gcnkern.dropout, X, 0.3))


def test_fx_and_compile_keep_our_masks(dropout):
    torch.compiler.reset()
    model = torch.nn.Sequential(dropout)
    compiled = torch.compile(lambda x: model(x), backend="eager", fullgraph=True)
    for one in (torch.fx.symbolic_trace(model), compiled):
        assert torch.equal(seeded(one, X), seeded(gcnkern.dropout, X, 0.3))
    model.eval()
    assert torch.equal(compiled(X), X)


def test_linear_under_the_tools(linear):
    torch.compiler.reset()
    model, expected = torch.nn.Sequential(linear), linear(X)
    compiled = torch.compile(lambda x: model(x), backend="eager", fullgraph=True)
    exported = torch.export.export(model, (X,), strict=True).module()
    for one in (torch.fx.symbolic_trace(model), torch.jit.script(model), compiled, exported):
        assert_close(one(X), expected)


@pytest.mark.parametrize("change", ["class", "instance", "function", "hook"])
@pytest.mark.parametrize("name", ["dropout", "linear"])
def test_changes_take_effect_and_can_be_undone(request, name, change):
    module = request.getfixturevalue(name)
    before, negated = seeded(module, X), lambda *args: -next(a for a in args if a is X)
    changes = {
        "class": lambda: mock.patch.object(type(module), "forward", negated),
        "instance": lambda: mock.patch.object(module, "forward", negated),
        "function": lambda: mock.patch.object(torch.nn.functional, name, negated),
        "hook": lambda: module.register_forward_hook(lambda _, inputs, out: -inputs[0]),
    }
    with changes[change]():
        assert torch.equal(module(X), -X)
    assert torch.equal(seeded(module, X), before)


def negated(forward, x):
    return -forward(x)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_a_wrapper_around_forward_is_copied(dropout, duplicate):
    dropout.forward = functools.partial(negated, dropout.forward)
    twin = duplicate(accelerate(dropout, dropout=True)).eval()
    assert torch.equal(twin(X), -X)
    assert torch.equal(seeded(dropout, X), -seeded(gcnkern.dropout, X, 0.3))


def test_torchscript_compiles_the_forward_that_is_there(dropout, monkeypatch):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return -input

    monkeypatch.setattr(torch.nn.Dropout, "forward", forward)
    dropout.p = 0.123  # TorchScript compiles a class once for the same constants
    assert torch.equal(torch.jit.script(torch.nn.Sequential(dropout))(X), -X)


def test_a_bias_that_broadcasts(linear):
    linear.bias = torch.nn.Parameter(torch.ones(1))
    assert_close(linear(X), X @ linear.weight.t() + 1)


class CopiesItself(Net):
    def __deepcopy__(self, memo):
        twin = object.__new__(type(self))
        for name, value in vars(self).items():
            setattr(twin, name, copy.deepcopy(value, memo))
        return twin


class AssignsItsState(Net):
    def __setstate__(self, state):
        self.__dict__ = state


def with_an_alias():
    net = Net()
    net.forward = accelerate(net).block
    return net


def with_a_hook():
    net = accelerate(Net())
    net.call_block = net.block
    return saved_and_loaded(net)


def parametrized():
    return torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(64, 64))


@pytest.mark.parametrize(
    "make", [CopiesItself, AssignsItsState, with_an_alias, with_a_hook, parametrized]
)
def test_models_with_their_own_ways(make):
    net = accelerate(make().eval())
    expected, twins = net(X), [copy.deepcopy(net)]
    twins += [] if make is parametrized else [saved_and_loaded(net)]
    for parameter in net.parameters():
        torch.nn.init.ones_(parameter)
    for twin in twins:
        assert torch.equal(twin(X), expected) and verdicts(twin)


@pytest.mark.parametrize("copied", [dict, dict.copy, lambda state: {**state}, copy.copy])
def test_a_copy_of_the_attributes_computes_with_its_own(copied):
    """As libraries for meta-learning clone a model."""
    net, twin = accelerate(Net().eval()), object.__new__(Net)
    state = vars(net)
    twin.__dict__ = state.copy() if copied is dict.copy else copied(state)
    twin._modules = dict(net._modules, first=torch.nn.Identity())
    assert_close(twin.block(X), (net.adjacency @ X).tanh())
    assert_close(twin(X), net.last(twin.block(X)))


def test_a_forward_of_the_instances_own():
    pyg = pytest.importorskip("torch_geometric.nn")
    parts = [(torch.nn.Linear(64, 64), "x -> x"), (torch.nn.functional.dropout, "x -> x")]
    model = accelerate(pyg.Sequential("x", parts), dropout=True)
    twin = copy.deepcopy(model)
    assert torch.equal(seeded(twin, X), seeded(model, X))
    assert verdicts(model)["F.dropout"] == verdicts(twin)["F.dropout"] == "yes"


def test_a_method_can_be_wrapped_and_bound_again():
    net = accelerate(Net().eval())
    expected, function = net(X), net.forward.__func__
    net.forward = types.MethodType(lambda self, x: -function(self, x), net)
    assert torch.equal(net(X), -expected)


def test_torchscript_of_a_wrapper_that_passes_lookups_on():
    class Wrapper(torch.nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def __getattr__(self, name):
            return self._modules["inner"] if name == "inner" else getattr(self.inner, name)

        def forward(self, x):
            return -self.inner(x)

    model = Wrapper(accelerate(torch.nn.Linear(64, 8)))
    assert_close(torch.jit.script(model)(X), model(X))


def test_dropout_keeps_the_strides_of_its_input(dropout):
    assert dropout(X.t()).stride() == X.t().stride()
