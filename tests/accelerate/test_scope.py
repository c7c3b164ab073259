"""The function mode is on during the model's call alone, and steps aside where it is not sure."""

import ast
import copy
import inspect
import subprocess
import sys
import threading
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from layer_cases import assert_close, assert_same_results
from scope_cases import NODES, WIDTH, Calls, Net, adjacency, compare, features, seeded, verdicts
from torch.overrides import TorchFunctionMode, has_torch_function_unary
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import gcnkern
from gcnkern import accelerate
from gcnkern._backend.torch_internals import FORGOTTEN_ARGUMENTS

pytestmark = pytest.mark.filterwarnings("ignore:Sparse", "ignore:.*torch.jit")


def is_watched(*_):
    return has_torch_function_unary(torch.empty(0))


class DenseNet(Net):
    """Tracers cannot take a sparse attribute."""

    def __init__(self):
        super().__init__()
        del self.adjacency

    def block(self, x):
        return F.dropout(self.first(x).tanh(), 0.5, self.training)


def test_other_threads_and_later_code_are_left_alone():
    def forward(x):
        thread = threading.Thread(target=lambda: seen.append(is_watched()))
        thread.start()
        thread.join()
        return is_watched()

    seen = []
    assert accelerate(Calls(forward))(features()) and seen == [False] and not is_watched()


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_exception_ends_it(error):
    inner = accelerate(Calls(mock.Mock(side_effect=error)))
    with pytest.raises(error):
        accelerate(Calls(inner))(features())
    assert not is_watched()


def test_a_mode_that_the_model_leaves_on_stays_on():
    with torch.device("cpu"):
        other = torch.device("meta")
        accelerate(Calls(lambda x: other.__enter__()))(features())
        assert torch.empty(0).is_meta
        other.__exit__(None, None, None)
    assert not is_watched()


def test_small_inputs_leave_it_off(monkeypatch):
    monkeypatch.undo()
    model, indices = accelerate(Calls(is_watched)), torch.arange(5)
    assert not model(features(30, WIDTH), torch.zeros(2, 60, dtype=torch.long))
    assert verdicts(model)["(functions)"] == "no the inputs are too small to gain"
    assert model({"x": [features(2048, WIDTH)]}) and model(indices) and model()
    model.adjacency = adjacency()
    assert model(features(30, WIDTH))


@pytest.mark.parametrize("width", [32, 256])
def test_wide_weights_make_up_for_few_nodes(monkeypatch, width):
    monkeypatch.undo()
    model = Calls(is_watched)
    model.layer = torch.nn.Linear(width, width)
    assert accelerate(model)(features(600, 3)) == (width == 256)
    assert not model(features(3, 600))


def test_the_models_other_methods_open_it():
    net = accelerate(Net(), dropout=True)
    net.block(features())
    assert verdicts(net)["F.dropout"] == verdicts(net)["torch.sparse.mm"] == "yes"
    assert type(net) is Net and net.block.__name__ == "block"


def test_a_method_outlives_its_model():
    net, x = Net().eval(), features()
    expected, block = net.block(x), accelerate(net).block
    del net
    assert_close(block(x), expected)


def test_each_part_of_a_container_opens_it():
    parts = accelerate(torch.nn.ModuleDict({"one": torch.nn.ModuleList([Calls(is_watched)])}))
    assert parts["one"][0](features())


def test_our_own_layers_do_not_pay_for_it():
    conv, seen = gcnkern.GCNConv(WIDTH, 4), []
    conv.lin.register_forward_hook(lambda *_: seen.append(is_watched()))
    model = accelerate(Calls(lambda x: (conv(x, torch.tensor([[0], [1]])), is_watched())[1]))
    accelerate(conv)
    assert model(features()) and seen == [False]


class Checkpointed(Net):
    def __init__(self, around, wrap):
        super().__init__()
        self.inner = torch.nn.Sequential(self.first, torch.nn.Dropout(), DenseNet())
        self.around, self.wrap = around, wrap

    def with_gradients_on(self, x):
        with torch.enable_grad():
            return self.block(x)

    def forward(self, x):
        parts = {
            "module": self.inner,
            "method": self.block,
            "lambda": lambda x: F.dropout(self.adjacency @ self.first(x)),
            "gradients on": self.with_gradients_on,
        }
        return F.dropout(self.wrap(parts[self.around], F.dropout(x)))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize("around", ["module", "method", "lambda", "gradients on"])
def test_a_checkpoint_repeats_the_masks(around, whole, reentrant):
    """A wrong mask in the second run would give a gradient that is not the output's."""
    wrap = partial(checkpoint, use_reentrant=reentrant)
    net = accelerate(Checkpointed(around, wrap), dropout=True)
    accelerate(net.inner[2], dropout=True)
    run, x, direction = partial(wrap, net) if whole else net, features(), features().detach()
    seeded(run, x).square().sum().backward()
    ahead, behind = (seeded(run, x + step * direction).double() for step in (1e-2, -1e-2))
    slope = (ahead.square().sum() - behind.square().sum()) / 2e-2
    assert (x.grad * direction).sum().item() == pytest.approx(slope.item(), rel=2e-2)
    assert verdicts(net).get("F.dropout", "no").startswith("no") == whole


def test_eval_and_inference_mode():
    net, x = Net().eval(), features()
    ours = accelerate(copy.deepcopy(net), dropout=True)
    with torch.inference_mode():
        assert_close(ours(x), net(x))
    assert verdicts(ours)["torch.sparse.mm"] == "yes" and "F.dropout" not in verdicts(ours)
    assert_same_results(ours, net, lambda one: one(x), [x])


TOOLS = {
    "fx": lambda net, x: torch.fx.symbolic_trace(net),
    "fx of a parent": lambda net, x: torch.fx.symbolic_trace(torch.nn.Sequential(net)),
    "script": lambda net, x: torch.jit.script(net),
    "trace": lambda net, x: torch.jit.trace(net, x),
    "compile": lambda net, x: torch.compile(net, backend="eager", fullgraph=True),
    "compiled method": lambda net, x: torch.compile(net.forward, backend="eager", fullgraph=True),
    "export": lambda net, x: torch.export.export(
        net, (x,), dynamic_shapes={"x": {0: torch.export.Dim("nodes")}}
    ).module(),
    "strict export": lambda net, x: torch.export.export(
        net, (x,), dynamic_shapes={"x": {0: torch.export.Dim("nodes")}}, strict=True
    ).module(),
    "vmap": lambda net, x: lambda x: torch.vmap(net)(x[None])[0],
    "functional call": lambda net, x: partial(torch.func.functional_call, net, net.state_dict()),
}


@pytest.mark.parametrize("tool", TOOLS)
def test_torchs_tools(tool):
    torch.compiler.reset()
    reference = DenseNet().eval()
    net = accelerate(copy.deepcopy(reference), dropout=True)
    made = TOOLS[tool](net, features().detach())
    for x in (features(NODES + 1, WIDTH), features(5, WIDTH)):
        assert_close(made(x), reference(x))
    assert "gcnkern" not in str(getattr(made, "code", "")) and not is_watched()
    assert_close(net(x := features()), reference(x))
    assert "F.linear" in verdicts(net)


def test_a_model_from_fx():
    reference = torch.fx.symbolic_trace(DenseNet())
    assert "F.linear" in compare(reference, features())
    net, x = accelerate(copy.deepcopy(reference)), features()
    assert_close(seeded(copy.deepcopy(net), x), seeded(reference, x))


@pytest.mark.parametrize("fullgraph", [True, False])
def test_a_compiled_part(fullgraph):
    torch.compiler.reset()
    reference, x = torch.nn.Sequential(DenseNet(), torch.nn.Linear(4, 4)), features()
    net = accelerate(copy.deepcopy(reference))
    net[0].compile(backend="eager", fullgraph=fullgraph)
    assert_same_results(net, reference, lambda one: seeded(one, x), [x])
    with torch._dynamo.config.patch(error_on_recompile=True):
        net(x)


def test_a_scripted_model_is_left_with_a_warning():
    scripted, x = torch.jit.script(DenseNet().eval()), features()
    expected = scripted(x)
    with pytest.warns(UserWarning, match="nothing to convert in RecursiveScriptModule"):
        assert torch.equal(accelerate(scripted)(x), expected)


@pytest.mark.parametrize("wraps_first", [False, True])
def test_distributed_data_parallel(tmp_path, wraps_first):
    reference, x = Net(), features()
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        net, wrap = copy.deepcopy(reference), torch.nn.parallel.DistributedDataParallel
        model = accelerate(wrap(net)) if wraps_first else wrap(accelerate(net))
        for one in (model, reference):
            seeded(one, x).square().sum().backward()
    finally:
        torch.distributed.destroy_process_group()
    assert_close(net.first.weight.grad, reference.first.weight.grad)
    assert verdicts(model)["torch.sparse.mm"] == "yes"


def test_other_modes_see_torchs_own_calls():
    class Recorder(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **kwargs or {})

    seen, net, x = [], accelerate(DenseNet()), features()
    with Recorder():
        net(x)
    with FlopCounterMode(display=False) as counter:
        net(x)
    assert seen.count(F.linear) == 2
    assert counter.get_total_flops() == 2 * NODES * WIDTH * (WIDTH + 4)
    with torch.device("cpu"):
        assert accelerate(Calls(is_watched))(x) and "(functions)" not in compare(Net(), x)


def test_a_wrapper_around_torchs_function_runs_once():
    original, x = F.dropout, features()
    with mock.patch.object(F, "dropout", lambda *args, **kw: 2 * original(*args, **kw)):
        assert "is replaced" in compare(Net(), x)["(functions)"]


def test_a_tensor_subclass_keeps_its_calls():
    class Tagged(torch.Tensor):
        pass

    net = accelerate(DenseNet(), dropout=True)
    assert type(net(features().as_subclass(Tagged))) is Tagged and verdicts(net) == {}


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_a_transformers_padding_stays_as_it_was():
    class Encoder(torch.nn.Module):
        def __init__(self):
            super().__init__()
            layer = torch.nn.TransformerEncoderLayer(WIDTH, 2, 8, batch_first=True)
            self.encoder = torch.nn.TransformerEncoder(layer, 1)

        def forward(self, x):
            return self.encoder(x, src_key_padding_mask=(torch.arange(8) > 5).expand(len(x), 8))

    net, x = Encoder().eval(), torch.randn(80, 8, WIDTH)
    with torch.no_grad():
        assert torch.equal(net(x), accelerate(net)(x))


def test_it_needs_no_pyg():
    program = (
        "import sys, torch; sys.modules['torch_geometric'] = None; import gcnkern;"
        "model = gcnkern.accelerate(torch.nn.Linear(64, 64)); model(torch.ones(9000, 64));"
        "print(gcnkern.report(model))"
    )
    assert "F.linear" in subprocess.check_output([sys.executable, "-c", program], text=True)


def test_a_wrapper_around_a_tensors_method_runs_once():
    original = torch.Tensor.tanh
    with mock.patch.object(torch.Tensor, "tanh", lambda x: 2 * original(x)):
        assert "is replaced" in compare(Net(), features())["(functions)"]


def test_a_weighted_loss_keeps_its_weights():
    def loss(x, weight):
        return F.l1_loss(x, x.detach().cos(), weight=weight)

    assert compare(loss, features(), torch.rand(NODES, WIDTH)) == {}


def test_we_know_each_argument_that_torch_forgets_to_give_a_mode():
    forgotten = {}
    for module in (F, torch.functional, torch._tensor, torch.nn.init):
        for function in ast.walk(ast.parse(inspect.getsource(module))):
            calls = ast.walk(function) if isinstance(function, ast.FunctionDef) else ()
            for call in (one for one in calls if isinstance(one, ast.Call)):
                if ast.unparse(call.func).endswith("handle_torch_function"):
                    given = {name.id for name in ast.walk(call) if isinstance(name, ast.Name)}
                    names = {one.arg for one in function.args.args + function.args.kwonlyargs}
                    if names - given and "kwargs" not in given:
                        forgotten[function.name] = " ".join(names - given)
    known = {function.__name__: name for function, name in FORGOTTEN_ARGUMENTS.items()}
    assert forgotten.items() <= known.items()


def test_a_helper_leaves_the_report_and_a_large_argument_alone():
    class Helped(Net):
        def parameters(self, recurse=True):
            return [{"params": list(super().parameters())}]

        def count(self, table):
            return len(table)

    class Late(Helped):
        def forward(self, x):
            return self.block(x)

    net = accelerate(Late())
    net(features())
    assert net.count(dict.fromkeys(range(10**5))) == 10**5
    assert verdicts(net)["torch.sparse.mm"] == "yes"


def test_like_layers_are_spared_it_once_one_had_nothing_to_take():
    pyg = pytest.importorskip("torch_geometric.nn")

    def note(x):
        seen.append(is_watched())
        return x

    def forward(x):
        return [conv(one, torch.tensor([[0], [1]])) for one in (x, x, x.repeat(2, 1))]

    seen, model = [], Calls(forward)
    model.conv = conv = pyg.GINConv(Calls(note))
    accelerate(model)(features()), model(features())
    assert seen == [True, False, True] * 2
