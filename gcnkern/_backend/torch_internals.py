"""Every use of torch's private API, so that a new release of torch needs changes here alone."""

import enum
import sys
import weakref
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, TypeVar

import torch
from torch import _C, Tensor, compiler
from torch._C import _functorch
from torch._C._dynamo.eval_frame import get_eval_frame_callback
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.fx.experimental.proxy_tensor import ProxyTorchDispatchMode
from torch.nn.modules import module as _module
from torch.utils import _device, _pytree

Function = TypeVar("Function", bound=Callable[..., Any])

pytree = _pytree
any_requires_grad: Callable[..., bool] = torch._C._any_requires_grad  # type: ignore[attr-defined]
retains_graph = torch._C._autograd._get_current_graph_task_keep_graph  # type: ignore[attr-defined]
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
# The guards inside torch.inference_mode and torch.no_grad, which take a fifth of their time.
inference_guard: Any = torch._C._InferenceMode
set_grad_enabled = torch._C._set_grad_enabled
HAS_BFLOAT16_PRODUCTS = torch.cpu._is_avx512_bf16_supported()  # as has every CPU with AMX
is_batched_gradient = _functorch.is_legacy_batchedtensor
tensor_without_data: Any = Tensor._make_wrapper_subclass
without_tensor_subclasses = torch._C.DisableTorchFunctionSubclass

_BATCHED: Any = torch._C._parse_dispatch_key("VmapMode")
_AUTOGRAD: Any = torch._C._parse_dispatch_key("AutogradFunctionality")
_SCRIPTING = vars(torch.jit._script)
_ORDINARY_TENSORS = (torch.nn.Parameter, Tensor, FakeTensor, FunctionalTensor)


class Mode(enum.Enum):
    EAGER = enum.auto()  # tensors hold real values
    SIMULATED = enum.auto()  # a meta or fake tensor, or a dispatch mode, which may make them
    TRACED = enum.auto()  # torch.compile, torch.export or torch.jit.trace
    TRANSFORMED = enum.auto()  # torch.func or forward-mode differentiation
    TORCH_ONLY = enum.auto()  # a tool that cannot follow our ops or their derivatives


EAGER, SIMULATED, TRACED, TRANSFORMED, TORCH_ONLY = Mode


def mode_of(tensor: Tensor) -> Mode:
    """How torch runs what is now computed from `tensor`."""
    is_traced = is_dynamo_compiling() or compiler._is_compiling_flag or _C._is_tracing()
    if _C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return TORCH_ONLY if is_traced or _defeats_autograd_functions() else TRANSFORMED
    if is_traced:
        return TORCH_ONLY if torch.onnx.is_in_onnx_export() else TRACED
    # Under is_grads_batched with create_graph, all tensors deny that they require gradients.
    if _C._dispatch_tls_is_dispatch_key_included(_BATCHED) and _C.is_grad_enabled():
        return TORCH_ONLY
    if _C._len_torch_dispatch_stack() or tensor.is_meta or type(tensor) is FakeTensor:
        return SIMULATED
    return EAGER


def _defeats_autograd_functions() -> bool:
    """Functionalisation refuses one, and an outer jvp silently skips the rule of an inner jvp."""
    kinds = [level.key() for level in _functorch.get_interpreter_stack() or ()]
    return (
        _functorch.TransformType.Functionalize in kinds
        or kinds.count(_functorch.TransformType.Jvp) > 1
    )


def is_ordinary(tensor: Any) -> bool:
    """False for a subclass, a nested tensor or a proxy, which know torch's ops and not ours."""
    return type(tensor) in _ORDINARY_TENSORS and not tensor.is_nested


def is_tracing() -> bool:
    """Whether sizes may be symbolic, so that comparing one would fix or bound it."""
    return is_dynamo_compiling() or compiler._is_compiling_flag or _C._is_tracing()


def is_under_compile() -> bool:
    """Also where torch.compile leaves this frame to Python, yet would compile those it calls."""
    return is_dynamo_compiling() or compiler._is_compiling_flag or bool(get_eval_frame_callback())


def is_compiled(function: Any) -> bool:
    """Whether this function or module came from torch.compile or from `Module.compile`."""
    state = getattr(function, "__dict__", {})
    marks = "_torchdynamo_orig_callable", "_compiled_call_impl", "dynamo_ctx"
    return any(state.get(mark) is not None for mark in marks)


def saved_tensors_hooks() -> Any:
    """The pack and unpack hooks now in force, as of a checkpoint; or None."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


def may_be_repeated() -> bool:
    """Whether this may be either run of a checkpoint, of torch's two kinds or of a library's own.

    The forward of an autograd.Function has forward mode off, even where it turns gradients on.
    """
    if not _C._is_fwd_grad_enabled():
        return not torch.is_inference_mode_enabled()
    return _C._current_graph_task_id() != -1 or saved_tensors_hooks() is not None


push_mode = _C._push_on_torch_function_stack
dispatch_modes = _C._len_torch_dispatch_stack


def pop_mode(kind: type) -> Any:
    """Takes off the innermost function mode, if it is of this kind."""
    depth = _C._len_torch_function_stack()
    is_innermost = depth and type(_C._get_function_stack_at(depth - 1)) is kind
    return _C._pop_torch_function_stack() if is_innermost else None


def remove_mode(mode: Any) -> None:
    """Wherever it is, since the code inside it may have left another on."""
    stack = [_C._pop_torch_function_stack() for _ in range(_C._len_torch_function_stack())]
    for other in reversed(stack):
        if other is not mode:
            push_mode(other)


def has_other_modes() -> bool:
    """A default device is one too, but it only looks at the functions that make tensors."""
    for place in range(_C._len_torch_function_stack()):
        if type(_C._get_function_stack_at(place)) is not _device.DeviceContext:
            return True
    return bool(dispatch_modes())


def being_scripted(default: Any) -> Any:
    """The module on which torch.jit.script looked up the caller, a `__prepare_scriptable__`."""
    frame = sys._getframe(2)
    return frame.f_locals.get("obj", default) if frame.f_globals is _SCRIPTING else default


# These leave an argument out when they hand their call to a function mode.
FORGOTTEN_ARGUMENTS = {
    torch.nn.functional.l1_loss: "weight",
    torch.chain_matmul: "out",
    Tensor.dim_order: "ambiguity_check",
}


def forgotten_argument(function: Any) -> dict[str, Any]:
    """From the function's own frame, which is just above."""
    frame: Any = sys._getframe(1)
    while frame is not None and frame.f_code is not function.__code__:
        frame = frame.f_back
    name = FORGOTTEN_ARGUMENTS[function]
    return {} if frame is None else {name: frame.f_locals[name]}


def constant_when_compiled(function: Function) -> Function:
    """torch.compiler.assume_constant_result, without the second that importing Dynamo takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def native_call(op: Any) -> Callable[..., Any]:
    """The dispatcher's entry for an op, below its Python wrapper."""
    return op._op  # type: ignore[no-any-return]


def record_once(name: str, library: torch.library.Library, key_of: Callable[..., Any]) -> None:
    """Makes a compiled graph call a pure op once for all calls with equal `key_of(*args)`."""
    results: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()

    def record(mode: Any, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
        graph, parts = mode.tracer.graph, pytree.tree_leaves(key_of(*args, **kwargs))
        # Inference tensors have no version, so any edit in between rules out sharing.
        schemas = (getattr(node.target, "_schema", None) for node in graph.nodes)
        edits = sum(schema.is_mutable for schema in schemas if schema is not None)
        key = edits, *(id(part) if isinstance(part, Tensor) else str(part) for part in parts)
        known = results.setdefault(graph, {})
        if key not in known:
            # The parts are kept so that their ids stay theirs.
            known[key] = mode.__torch_dispatch__(op, types, args, kwargs), parts
        return known[key][0]

    torch.library.register_torch_dispatch(name, ProxyTorchDispatchMode, record, lib=library)


def raw_stream(tensor: Tensor) -> int:
    return torch._C._cuda_getCurrentRawStream(tensor.get_device())


def refuse_if(flag: Tensor, message: str, may_wait: bool) -> None:
    """Raises ValueError. Where `flag` has no value yet, its program stops when it runs."""
    is_symbolic = compiler.is_compiling() or type(flag) in (FakeTensor, FunctionalTensor)
    if is_symbolic or flag.is_meta or not may_wait:
        torch._assert_async(~flag, message)
    elif torch.func.debug_unwrap(flag).any():
        raise ValueError(message)


def is_below_autograd() -> bool:
    """As in __torch_dispatch__, where nothing is recorded although gradients are enabled."""
    excluded = torch._C._dispatch_tls_is_dispatch_key_excluded(_AUTOGRAD)
    return excluded and not torch.is_inference_mode_enabled()


def exchange(first: Tensor, second: Tensor) -> bool:
    """Swaps all that two tensors hold, types included, if only these objects refer to them."""
    both: tuple[Any, Any] = first, second
    with without_tensor_subclasses():
        if any(one._use_count() > 1 or weakref.getweakrefs(one) for one in both):
            return False
        torch.utils.swap_tensors(first, second)
    return True


def coo_parts(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """The indices and the detached values of a COO tensor, which need not be coalesced."""
    return matrix._indices(), matrix._values()


def entries_of(matrix: Tensor) -> int:
    return matrix._nnz()


def child_of(module: torch.nn.Module, name: str) -> Any:
    """A submodule or None, without the slow path that reading it as an attribute takes."""
    return module._modules.get(name)


def member_of(module: Any, name: str) -> Any:
    """`getattr`, which reaches a parameter, submodule or buffer only after it has failed once."""
    if name not in module.__dict__:
        if name in module._parameters:
            return module._parameters[name]
        if name in module._modules:
            return module._modules[name]
        if name in module._buffers:
            return module._buffers[name]
    return getattr(module, name)


def tensors_of(module: torch.nn.Module) -> list[Tensor]:
    """Its plain attributes and buffers that are ordinary tensors."""
    # `is_ordinary` with no call for each attribute, which a tiny model's step would feel.
    values: Any = *dict.values(vars(module)), *module._buffers.values()
    tensors = compress(values, map(_ORDINARY_TENSORS.__contains__, map(type, values)))
    return [one for one in tensors if not one.is_nested]


def has_hooks(module: Any) -> bool:
    """Whether a call of `module` runs any beside its `forward`."""
    return bool(
        module._forward_pre_hooks
        or module._forward_hooks
        or module._backward_pre_hooks
        or module._backward_hooks
        or _module._global_forward_pre_hooks
        or _module._global_forward_hooks
        or _module._global_backward_pre_hooks
        or _module._global_backward_hooks
    )


def bare_weights(
    linears: Sequence[Any], forward: Callable[..., Any], allows_bias: bool
) -> list[Tensor] | None:
    """The weights of linear modules, if those tell all that calling the modules would do."""
    weights = []
    for linear in linears:
        kind, state, parameters = type(linear), linear.__dict__, linear._parameters
        is_wrapped = "forward" in state or "_call_impl" in state or linear._compiled_call_impl
        is_overridden = kind.forward is not forward or kind.__call__ is not torch.nn.Module.__call__
        if is_wrapped or is_overridden or has_hooks(linear):
            return None
        # The replicas of DataParallel hold their parameters as plain attributes.
        weight = state["weight"] if "weight" in state else parameters.get("weight")
        # Lazy and quantised weights are of other types, and a parametrisation is a child module.
        if type(weight) not in _ORDINARY_TENSORS or linear._modules:
            return None
        bias = state.get("bias", parameters.get("bias"))
        if bias is not None and not (allows_bias and bias.shape == (weight.shape[0],)):
            return None
        weights.append(weight)
    return weights


# The method that DataParallel copies a module with.
REPLICATE = "_replicate_for_data_parallel"
