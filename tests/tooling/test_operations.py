"""Each of torch's tools, on each row of the table of sample calls."""

import io

import pytest
import torch
from sample_calls import SAMPLES, SampleModel, arguments_of, filtered, prepared
from tooling_cases import QUICK_INDUCTOR, assert_same, kernels_run, learners, loss_of, outcome
from torch import func
from torch._subclasses import FakeTensorMode
from torch.autograd import functional
from torch.export import Dim

from gcnkern._backend import devices, selection
from gcnkern._ops import dense

ANY_SIZE = {0: Dim.AUTO}, {1: Dim.AUTO}, {0: Dim.AUTO}


@pytest.fixture(params=SAMPLES)
def sample(request):
    return SAMPLES[request.param]


def seeded(function):
    def run(*args):
        torch.manual_seed(3)
        return function(*args)

    return run


def assert_trains_alike(model, args, run, owner=None):
    assert_same(outcome(owner or model, args, seeded(run)), outcome(model, args, seeded(model)))


def assert_runs_its_kernels(sample, model, args, run):
    is_cpus_own = sample.cpu_float32 or sample.is_random
    if not is_cpus_own or (devices.is_host(args[0]) and selection.backend() in dense.FASTER_ON):
        assert kernels_run(lambda: outcome(model, args, run)) >= set(sample.kernels.split())


def as_function(model, args):
    """Of everything that learns, with values for that."""
    names = list(learners(model, args))

    def function(*tensors):
        given = dict(zip(names, tensors, strict=True))
        inputs = tuple(given.pop(f"input {place}", arg) for place, arg in enumerate(args))
        return func.functional_call(model, given, inputs)

    return seeded(function), tuple(t.detach() for t in learners(model, args).values())


def test_the_kernels_agree_with_the_fallback(sample, device):
    model, args = prepared(sample, device)
    assert_runs_its_kernels(sample, model, args, model)
    expected = outcome(model, args)
    with selection.forced_backend("torch"):
        assert not kernels_run(lambda: outcome(model, args))
        if not sample.is_random:  # the fallback draws torch's masks
            assert_same(outcome(model, args), expected)


def test_derivatives_match_finite_differences(sample, device):
    function, primals = as_function(*prepared(sample, device, torch.float64))
    inputs = [primal.requires_grad_() for primal in primals]
    options = {"fast_mode": True, "check_batched_grad": True}
    assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True, **options)
    assert torch.autograd.gradgradcheck(function, inputs, check_fwd_over_rev=True, **options)


def test_each_gradient_alone(sample, device):
    function, primals = as_function(*prepared(sample, device))
    expected = functional.vjp(lambda *tensors: loss_of(function(*tensors)), primals)[1]
    for place, gradient in enumerate(expected):
        inputs = [primal.clone().requires_grad_(i == place) for i, primal in enumerate(primals)]
        assert_same(torch.autograd.grad(loss_of(function(*inputs)), inputs[place]), gradient)


def along_lines(function, primals):
    """A loss of two numbers, which move the first argument and all the others."""
    directions = list(map(torch.rand_like, primals))

    def loss(steps):
        pairs = enumerate(zip(primals, directions, strict=True))
        moved = (start + steps[min(place, 1)] * way for place, (start, way) in pairs)
        return function(*moved).sin().mean()

    return loss, primals[0].new_zeros(2)


def jacfwd(function):
    return func.jacfwd(function, randomness="same")


def test_transforms_agree_with_autograd(sample, device):
    loss, origin = along_lines(*as_function(*prepared(sample, device)))
    first, second = functional.jacobian(loss, origin), functional.hessian(loss, origin)
    for derivative in (func.grad, func.jacrev, jacfwd):
        assert_same(derivative(loss)(origin), first)
    for outer, inner in [(jacfwd, func.jacrev), (func.jacrev, jacfwd), (func.jacrev, func.jacrev)]:
        assert_same(outer(inner(loss))(origin), second)
    assert_same(functional.hessian(loss, origin, vectorize=True), second)
    if not sample.is_random:  # these two take the fallback
        assert_same(jacfwd(jacfwd(loss))(origin), second)
        assert_same(func.functionalize(loss)(origin), loss(origin))


def test_vmap_over_each_argument(sample, device):
    function, primals = as_function(*prepared(sample, device))
    both = func.grad_and_value(lambda *args: loss_of(function(*args)), tuple(range(len(primals))))
    for place, primal in enumerate(primals):
        variants = primal, primal + torch.rand_like(primal)
        each = [both(*primals[:place], one, *primals[place + 1 :]) for one in variants]
        dims = tuple(-1 if i == place else None for i in range(len(primals)))
        args = *primals[:place], torch.stack(variants, -1), *primals[place + 1 :]
        gradients, values = func.vmap(both, dims, randomness="same")(*args)
        for index, expected in enumerate(each):
            assert_same(([one[index] for one in gradients], values[index]), expected)


@pytest.mark.parametrize("name", ["sum", "max", "sddmm"])
def test_transforms_run_our_kernels(name, device):
    function, primals = as_function(*prepared(SAMPLES[name], device))
    gradient = func.grad(lambda *args: loss_of(function(*args)), tuple(range(len(primals))))
    ran = kernels_run(lambda: func.vmap(gradient)(*(primal[None] for primal in primals)))
    assert ran >= set(SAMPLES[name].kernels.split())


def test_batched_gradients_can_be_differentiated(sample, device):
    function, primals = as_function(*prepared(sample, device))
    inputs = [primal.requires_grad_() for primal in primals]
    y = function(*inputs).sin()
    seeds = torch.stack([y.detach(), y.detach().cos()])
    batched = torch.autograd.grad(y, inputs, seeds, is_grads_batched=True, create_graph=True)
    each = [torch.autograd.grad(y, inputs, seed, create_graph=True) for seed in seeds]
    results = [
        (first, torch.autograd.grad(sum(map(loss_of, first)), inputs, retain_graph=True))
        for first in (batched, list(map(torch.stack, zip(*each, strict=True))))
    ]
    assert_same(*results)


@pytest.mark.slow
def test_one_compiled_graph_trains_on_any_size(sample, device):
    model, args = prepared(sample, device)
    run = torch.compile(model, fullgraph=True, backend="aot_eager", dynamic=True)
    assert_trains_alike(model, args, run)
    args = arguments_of(sample, device, args[0].dtype, more_nodes=6)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_trains_alike(model, args, run)
        # Dynamo of torch 2.10 says that it is exporting, and so gets torch's dense product.
        if sample.is_compiled and not (sample.cpu_float32 and torch.__version__ < "2.11"):
            assert_runs_its_kernels(sample, model, args, run)


@pytest.mark.slow
def test_an_exported_program_trains_on_any_size_and_back_end(sample, device):
    (model, args), file = prepared(sample, device), io.BytesIO()
    # Strict export traces with Dynamo and the other does not, so each device takes one.
    strict = not devices.is_host(args[0])
    torch.export.save(
        torch.export.export(model, args, dynamic_shapes=ANY_SIZE, strict=strict), file
    )
    loaded = torch.export.load(file).module()
    args = arguments_of(sample, device, args[0].dtype, more_nodes=6)
    assert_trains_alike(model, args, loaded, loaded)
    if not sample.cpu_float32:  # an exported program has torch's dense product
        assert_runs_its_kernels(sample, loaded, args, loaded)
    with selection.forced_backend("torch"):
        assert_trains_alike(model, args, loaded, loaded)


class Together(torch.nn.Module):
    """Inductor and ONNX are slow to start, so they take many samples at once."""

    def __init__(self, *names):
        super().__init__()
        self.parts = torch.nn.ModuleList(SampleModel(SAMPLES[name]) for name in names)

    def forward(self, *args):
        return torch.cat([part(*args) for part in self.parts])


@pytest.mark.slow
def test_inductor(device):
    model = Together("max", "adjoint").to(device, torch.float64)
    args = arguments_of(SAMPLES["max"], device, torch.float64)
    run = torch.compile(model, fullgraph=True, dynamic=True, options=QUICK_INDUCTOR)
    assert_trains_alike(model, args, run)
    assert_runs_its_kernels(SAMPLES["max"], model, args, run)


@pytest.mark.slow
def test_a_compiled_filter_follows_its_basis_and_the_back_end(device):
    model, args = prepared(SAMPLES["adjoint"], device)
    run = torch.compile(model, fullgraph=True, backend="aot_eager")
    run(*args)
    model.call = filtered(("jacobi", 2.5, 1))
    with selection.forced_backend("torch"):
        assert_trains_alike(model, args, run)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_leaves_the_functions_alone(sample, dtype, device):
    model, args = prepared(sample, device, torch.float32)
    expected = outcome(model, args, seeded(model))
    with torch.autocast(device.type, dtype):
        found = outcome(model, args, seeded(model))
    is_layer = isinstance(model.part, torch.nn.Module)
    for name, exact in expected.items():
        allowed = 5 * torch.finfo(dtype).eps * float(exact.abs().max()) if is_layer else 0
        torch.testing.assert_close(found[name].float(), exact, rtol=0, atol=allowed)


def test_meta_and_fake_tensors_have_the_real_shapes(sample, device):
    model, args = prepared(sample, device)
    with FakeTensorMode(allow_non_fake_inputs=True):
        fake = model(*args)
    real = outcome(model, args)
    assert type(real["output"]) is torch.Tensor and real["output"].isfinite().all()
    assert fake.shape == real["output"].shape
    meta = outcome(*prepared(sample, "meta"))
    assert [one.shape for one in meta.values()] == [one.shape for one in real.values()]


def test_training_can_follow_inference_mode(sample, device):
    model, args = prepared(sample, device)
    with torch.inference_mode():
        output = seeded(model)(*args)
    assert_same(outcome(model, args, seeded(model))["output"], output)
