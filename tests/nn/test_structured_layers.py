"""What GraphPool and LocallyConnected share: they own a structure, which must follow the model."""

import copy
import io

import pytest
import torch

from gcnkern import Graph
from gcnkern.nn import GraphPool, LocallyConnected


def network(step):
    """Other steps give the same shapes with other neighbours and clusters."""
    nodes = torch.arange(12)
    graph = Graph.from_edge_index(torch.stack([nodes, nodes.roll(step)]))
    return torch.nn.Sequential(
        LocallyConnected(2, 3, graph),
        GraphPool((nodes.roll(step) // 2).clamp(max=3)),
        GraphPool(nodes[:4].roll(step) // 2, "mean"),
    )


def saved_and_loaded(value, **options):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), **options)


@pytest.fixture
def x(device):
    return torch.randn(5, 12, 2, device=device)


@pytest.mark.parametrize("assign", [False, True])
def test_a_state_dict_brings_its_structure(x, assign):
    saved, other = network(1).to(x.device), network(2).to(x.device)
    state = saved_and_loaded(saved.state_dict(), weights_only=True)
    assert list(state) == ["0.weight", "0.bias", "0.edge_index", "1.clusters", "2.clusters"]
    other.load_state_dict(state, assign=assign)
    assert torch.equal(other(x), saved(x))


@pytest.mark.parametrize(
    ("key", "index", "message"),
    [("0.edge_index", 12, "index 12, out of range for 12"), ("1.clusters", -1, "index -1")],
)
def test_a_damaged_structure_is_refused(key, index, message):
    model = network(1)
    state, before = copy.deepcopy(model.state_dict()), copy.deepcopy(model.state_dict())
    state[key].view(-1)[0] = index
    with pytest.raises(IndexError, match=f"the saved {key} holds the {message}"):
        model.load_state_dict(state)
    torch.testing.assert_close(model.state_dict(), before)


WRITES = {
    "copy_": lambda layer, name, value: getattr(layer, name).copy_(value),
    "data": lambda layer, name, value: getattr(layer, name).data.copy_(value),
    "assignment": setattr,
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("compiles", [False, True])
def test_a_call_follows_a_write_to_the_buffers(x, write, compiles):
    model, other = network(1).to(x.device), network(2).to(x.device)
    other[0].weight = model[0].weight
    call = torch.compile(model, fullgraph=True, backend="eager") if compiles else model
    assert not torch.equal(call(x), other(x))
    for layer, source in zip(model, other, strict=True):
        WRITES[write](layer, *next(source.named_buffers()))
    torch.testing.assert_close(call(x), other(x))


def test_functional_call_brings_its_structure(x):
    model, other = network(1).to(x.device), network(2).to(x.device)
    expected = model(x)
    assert torch.equal(torch.func.functional_call(model, other.state_dict(), x), other(x))
    assert torch.equal(model(x), expected)


def test_an_ensemble_gives_each_member_its_structure():
    members, x = [network(1), network(2)], torch.randn(12, 2)
    call = torch.vmap(lambda *state: torch.func.functional_call(members[0], state, x))
    expected = torch.stack([member(x) for member in members])
    torch.testing.assert_close(call(*torch.func.stack_module_state(members)), expected)


@pytest.mark.parametrize("clusters", [[0, 0, 0], [0, 1, 2]])
def test_an_edit_may_change_the_number_of_clusters(clusters):
    pool, clusters, x = GraphPool(torch.tensor([0, 1, 1])), torch.tensor(clusters), torch.eye(3)
    expected = GraphPool(clusters)(x)
    pool.clusters.copy_(clusters)
    assert torch.equal(pool(x), expected)
    with pytest.raises(IndexError, match="assign to this buffer"):
        torch.vmap(pool)(x[None])
    pool.clusters = clusters
    assert torch.equal(torch.vmap(pool)(x[None])[0], expected)


def test_neighbours_that_do_not_fit_the_weights_are_refused():
    layer = network(1)[0]
    layer.edge_index = layer.edge_index[:, 1:]
    with pytest.raises(ValueError, match="edge_index has 23 neighbours but weight has 24"):
        layer(torch.ones(12, 2))


def test_a_structure_of_another_size_is_refused():
    with pytest.raises(RuntimeError, match="size mismatch for clusters"):
        GraphPool(torch.arange(3)).load_state_dict(GraphPool(torch.arange(4)).state_dict())


def test_whole_models_are_copied_and_pickled(x):
    model = network(1).to(x.device)
    for twin in copy.deepcopy(model), saved_and_loaded(model, weights_only=False):
        assert torch.equal(twin(x), model(x))
    assert saved_and_loaded(GraphPool(), weights_only=False).clusters is None


def test_layers_follow_to(x):
    model = network(1)
    expected = model(x.cpu())
    out = model.to(x.device, torch.float64)(x.double())
    assert (out.dtype, out.device) == (torch.float64, x.device)
    torch.testing.assert_close(out.float().cpu(), expected)


def test_a_model_on_the_meta_device_gives_shapes_and_loads_later(x):
    saved, model = network(1).to(x.device), network(2).to("meta")
    assert model(x.to("meta")).shape == (5, 2, 3)
    model = copy.deepcopy(model)
    assert model(x.to("meta")).shape == (5, 2, 3)
    model.to_empty(device=x.device).load_state_dict(saved.state_dict())
    assert torch.equal(model(x), saved(x))


def test_structure_loaded_in_inference_mode_can_train(x):
    model = network(1).to(x.device)
    with torch.inference_mode():
        model.load_state_dict(network(2).state_dict())
    model(x).sum().backward()
    assert model[0].weight.grad.any()


@pytest.mark.slow
def test_the_network_compiles_as_one_graph(x):
    model = network(1).to(x.device)
    outs = model(x), torch.compile(model, fullgraph=True, backend="aot_eager")(x)
    torch.testing.assert_close(*outs)
    torch.testing.assert_close(*(torch.autograd.grad(out.sum(), model[0].weight) for out in outs))
