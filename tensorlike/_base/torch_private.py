"""The private torch APIs that this package uses, so that a new torch release changes few files."""

import functools
import importlib
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from types import FrameType, FunctionType
from typing import Any, TypeVar, cast

import torch
from torch._C._dynamo import eval_frame, guards
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import _symbolic_trace
from torch.fx.proxy import Attribute, Proxy, TracerBase

from tensorlike._base.stored import Decorator, stored_in
from tensorlike._base.types import Truth

Function = TypeVar("Function", bound=Callable[..., object])
_Marked = TypeVar("_Marked")

# A module's children in declaration order. The public iterators drop repeats and None, and cannot be written.
MODULE_TABLES = ("_parameters", "_buffers", "_modules")


def module_tables(module: torch.nn.Module) -> list[dict[str, object]]:
    return [getattr(module, name) for name in MODULE_TABLES]


def pytree_node(cls: type[object]) -> Any:
    """How `cls` was registered as a pytree node, or None. torch 2.9 has no public pytree module."""
    return torch.utils._pytree.SUPPORTED_NODES.get(cls)


def register_record(
    cls: type[object],
    flatten: Callable[[Any], tuple[dict[str, object], object]],
    unflatten: Callable[[Iterable[object], Any], object],
) -> None:
    """Makes `cls` a pytree node. `flatten` gives the children by attribute, and a context."""
    pytree: Any = torch.utils._pytree

    def without_keys(record: object) -> tuple[list[object], object]:
        children, context = flatten(record)
        return list(children.values()), context

    def with_keys(record: object) -> tuple[list[tuple[object, object]], object]:
        children, context = flatten(record)
        return [(pytree.GetAttrKey(name), child) for name, child in children.items()], context

    name = f"{cls.__module__}.{cls.__qualname__}"
    pytree.register_pytree_node(
        cls, without_keys, unflatten, serialized_type_name=name, flatten_with_keys_fn=with_keys
    )


def register_collation(
    base: type[object], collated: Callable[[Sequence[object], Callable[[list[object]], object]], object]
) -> None:
    """Has `default_collate` give `collated` the instances of `base`, and the way to collate their parts."""
    module: Any = importlib.import_module("torch.utils.data._utils.collate")

    def collate(batch: Sequence[object], *, collate_fn_map: object) -> object:
        return collated(batch, functools.partial(module.collate, collate_fn_map=collate_fn_map))

    module.default_collate_fn_map[base] = collate


def other_storage_users(tensor: torch.Tensor) -> int:
    """How many tensors besides `tensor` use its storage. Only torch's own reference count knows."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) - 2  # `tensor` and `storage` hold one each


def is_held_by_torch(tensor: Any) -> bool:
    """Whether torch's C++ side refers to this very tensor: as a `.grad`, or saved for backward."""
    return bool(tensor._use_count() > 1)


def is_view(tensor: torch.Tensor) -> bool:
    """Whether `tensor` keeps a base alive. There is no public way to ask."""
    return tensor._is_view()


def storage_identity(tensor: torch.Tensor) -> int:
    """Tells storages apart where they have no address, as for meta and fake tensors."""
    return int(tensor.untyped_storage()._cdata)


def inner_tensors(tensor: Any) -> list[torch.Tensor] | None:
    """The dense tensors that hold a sparse tensor's or a wrapper subclass's data; None for other tensors."""
    if hasattr(tensor, "__tensor_flatten__"):
        inner = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
        return [part for part in inner if isinstance(part, torch.Tensor)]
    if tensor.layout == torch.sparse_coo:
        return [tensor._values(), tensor._indices()]  # the public methods refuse uncoalesced tensors
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.values(), tensor.crow_indices(), tensor.col_indices()]
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return [tensor.values(), tensor.ccol_indices(), tensor.row_indices()]
    return None


def compile_time(cache: int = 0) -> Decorator:
    """Makes dynamo run a function and take its result as a constant. `cache` bounds a cache of results.

    This is `torch.compiler.assume_constant_result`, which would take a second to import dynamo.
    """

    def decorate(function: _Marked) -> _Marked:
        marked: Any = function
        if cache:
            cached = functools.lru_cache(cache)(marked)
            marked = functools.wraps(marked)(lambda *args: cached(*args))
            del marked.__wrapped__
        marked._dynamo_marked_constant = True
        return cast(_Marked, marked)

    return decorate


def inline_only(function: Function, callees_too: bool = True) -> Function:
    """Stops dynamo from compiling `function` as a frame of its own after a graph break; it still inlines it.

    One function serves every guard, so it would soon hit the recompile limit. `torch.compiler.disable`
    would forbid inlining as well.
    """
    action = eval_frame._FrameAction
    strategy = eval_frame._FrameExecStrategy(action.SKIP, action.SKIP if callees_too else action.DEFAULT)
    eval_frame.set_code_exec_strategy(cast(FunctionType, function).__code__, strategy)
    return function


def for_dynamo(function: Callable[..., object], twin: Callable[..., object]) -> None:
    """Makes dynamo read `twin` in place of `function`, whose fast path then need not ask who is running."""
    vars(function)["_torchdynamo_inline"] = twin


def dynamo_stack() -> traceback.StackSummary:
    """The frames that dynamo traces, which are not on Python's stack, less its own way into a twin."""
    stack = torch._guards.TracingContext.extract_stack()
    return traceback.StackSummary(frame for frame in stack if frame.name != "getattr_and_trace")


def dynamo_output() -> Any:
    """What dynamo has made so far of the frame that it is compiling."""
    return sys.modules["torch._dynamo.symbolic_convert"].InstructionTranslator.current_tx().output


def is_stock_tracing() -> bool:
    """Whether an FX tracer is running. The public `is_fx_tracing` warns, and is true under export too."""
    return _symbolic_trace.is_fx_symbolic_tracing() and not is_intercepted()


def is_intercepted() -> bool:
    """Whether a dispatch mode (fake tensors, make_fx) or a torch.func transform hides the data."""
    return torch._C._len_torch_dispatch_stack() > 0 or torch._C._are_functorch_transforms_active()


# Whether a torch.func transform is running. It is the builtin itself, since fast paths call it.
is_transformed: Callable[[], bool] = torch._C._are_functorch_transforms_active
# How many dispatch modes are on; the builtin, likewise.
dispatch_modes: Callable[[], int] = torch._C._len_torch_dispatch_stack


def likeness_test(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """Tells whether other values have the classes, sizes and dtypes of these dense tensors, all in C++.

    It also wants the same device, `requires_grad` and state of the dispatcher. It keeps no tensor.
    """
    sizes, strides = [list(each.shape) for each in tensors], [[None] * each.ndim for each in tensors]
    test: Any = cast(Any, guards).TensorGuards(
        *tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides
    )
    return cast("Callable[..., bool]", test.check)


def is_batched(tensor: torch.Tensor) -> bool:
    """Whether it is one of vmap's tensors, which deny that they require grad."""
    return torch._C._functorch.is_batchedtensor(tensor)


def is_functional(tensor: torch.Tensor) -> bool:
    """Whether it is one of the tensors with which AOTAutograd traces."""
    return isinstance(tensor, torch._subclasses.functional_tensor.FunctionalTensor)


def below_autograd(operator: Callable[..., object], *args: object) -> None:
    """Passes a call on from an operator's autograd kernel."""
    with torch._C._AutoDispatchBelowAutograd():
        operator(*args)


def is_fake(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, FakeTensor)


def is_recording_operators() -> bool:
    """Whether make_fx, export, AOTAutograd or `jit.trace` is recording ATen operators."""
    proxy_tensor = sys.modules.get("torch.fx.experimental.proxy_tensor")
    return is_jit_tracing() or (proxy_tensor is not None and proxy_tensor.get_proxy_mode() is not None)


def keep_under_inductor(operator: object) -> None:
    """Makes an operator without a result an ordered effect, or an older inductor would drop it."""
    if not hasattr(torch._library.utils, "is_impure"):  # through which it now honours `has_side_effect`
        effects = importlib.import_module("torch._higher_order_ops.effects")
        effects._register_effectful_op(operator, effects._EffectType.ORDERED)
        torch.fx.node.has_side_effect(
            torch.ops.prims._sink_tokens.default
        )  # or the effects go with their end


def replace_call(operator: Any, wrap: Callable[[Callable[..., None]], Callable[..., None]]) -> None:
    """Wraps what Python calls for an operator. The way through the dispatcher and back takes microseconds.

    It changes the operator's hash.
    """
    operator._op = wrap(operator._op)


def assert_symbolic(condition: Truth, message: str) -> None:
    """Keeps a condition on sizes in a captured graph. Export needs the operator, and inductor the check."""
    torch.ops.aten._assert_scalar.default(condition, message)
    cast(Any, torch)._check(condition)


@stored_in("tensorlike._torch_private")  # a module that is lowered for export calls it
def assert_metadata(tensor: torch.Tensor, rank: bool, dtype: bool, device: bool) -> None:
    """Makes a graph of ATen operators reject what differs from `tensor`, which it otherwise would not."""
    # The operator's `size=` cannot take symbolic sizes, so a permutation stands for the rank.
    torch.ops.aten._assert_tensor_metadata.default(
        tensor.permute(list(range(tensor.ndim))) if rank else tensor,
        dtype=tensor.dtype if dtype else None,
        device=tensor.device if device else None,
    )


def assert_rank_and_dtype(tensor: Proxy, example: torch.Tensor, key: str) -> None:
    """The same, for a tensor that is known only as a Proxy. Its nodes keep their examples under `key`."""
    aten, add = torch.ops.aten, functools.partial(tracer_of(tensor).create_proxy, "call_function")
    same = add(aten.permute.default, (tensor, list(range(example.ndim))), {})
    same.node.meta[key] = example
    add(aten._assert_tensor_metadata.default, (same,), {"dtype": example.dtype}).node.meta[key] = None


def tracer_of(proxy: Proxy) -> TracerBase:
    assert proxy.tracer is not None
    return proxy.tracer


def with_all_arguments_positional(function: Callable[..., object], count: int) -> FunctionType:
    """A copy that takes `*args` as one argument, as the stock tracer makes of a root function."""
    return _symbolic_trace._patch_function(cast(FunctionType, function), count)


def has_no_node_yet(value: object) -> bool:
    """Whether `value` is an attribute Proxy whose node will be created on first use."""
    return isinstance(value, Attribute) and value._node is None


def version_of(tensor: torch.Tensor) -> int | None:
    """Counts the writes to a tensor and to its views. A lazy module's tensors allow no question."""
    with torch._C.DisableTorchFunction():
        return None if tensor.is_inference() else tensor._version


# What a lowered guard calls.
ASSERT: Callable[..., None] = torch._assert


def is_impure(module: torch.nn.Module) -> bool:
    return bool(getattr(module, "_is_impure", False))


def answer_for_purity(has_effects: Callable[[torch.nn.Module], bool]) -> None:
    """Makes dead-code elimination keep the call of each module that `has_effects`.

    It asks the module's `_is_impure`, and looks no deeper. Passes such as `split_module` make modules that
    nobody gets to mark, so their base class has to answer. A module's own attribute of that name still wins.
    """

    class Answer:
        def __get__(self, module: torch.nn.Module | None, owner: object = None) -> bool:
            return module is not None and has_effects(module)

    cast(Any, torch.nn.Module)._is_impure = Answer()


def on_fx_traces(start: Callable[[], None], end: Callable[[], None]) -> None:
    """Calls `start` and `end` around each FX trace.

    A tracer has no hook. But it replaces each name given to `fx.wrap`, and puts it back at the end.
    """

    def wrapped() -> None:
        """The one name in the namespace."""

    class Namespace(dict[str, object]):
        def __setitem__(self, name: str, value: object) -> None:
            (end if value is wrapped else start)()

    namespace = Namespace(wrapped=wrapped)
    _symbolic_trace._wrapped_fns_to_patch[id(namespace), "wrapped"] = namespace


class _JitTraces(threading.local):
    def __init__(self) -> None:
        self.inputs: list[object] = []


_jit_traces = _JitTraces()


def around_jit_traces(context: "Callable[[], AbstractContextManager[None, bool | None]]") -> None:
    """Runs each `jit.trace` inside `context`. It has no hook, and asking at each guard would be slow."""

    def wrap(owner: object, name: str, position: int) -> None:
        create: Callable[..., object] = getattr(owner, name)

        def traced(*args: object) -> object:
            _jit_traces.inputs.append(args[position])
            try:
                with context():
                    return create(*args)
            finally:
                _jit_traces.inputs.pop()

        setattr(owner, name, traced)

    for suffix in ("", "_with_dict"):
        wrap(torch._C, "_create_function_from_trace" + suffix, 2)
        wrap(torch._C.ScriptModule, "_create_method_from_trace" + suffix, 3)
    wrap(torch._C, "_create_graph_by_tracing", 1)  # for `torch.onnx.export(dynamo=False)`


def is_jit_tracing() -> bool:
    """Whether `jit.trace` is recording. It pauses inside an operator."""
    return len(_jit_traces.inputs) > 0 and torch._C._is_tracing()


def jit_trace_inputs() -> list[torch.Tensor]:
    leaves = torch.utils._pytree.tree_leaves(_jit_traces.inputs[-1])
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]


def captured_inputs(by_dynamo: bool) -> tuple[list[Proxy], str]:
    """The inputs of the graph that is being recorded, and the key of their examples in `node.meta`."""
    if by_dynamo:
        tracer, key = dynamo_output().root_tracer, "example_value"
    else:
        tracer, key = sys.modules["torch.fx.experimental.proxy_tensor"].get_proxy_mode().tracer, "val"
    return [Proxy(node, tracer) for node in tracer.graph.find_nodes(op="placeholder")], key


def wrapped_function_running(frame: FrameType) -> object:
    """The function, such as `math.isnan`, that FX's wrapper in `frame` calls. Only a local variable says."""
    return frame.f_locals.get("orig_fn") if frame.f_globals is vars(_symbolic_trace) else None
