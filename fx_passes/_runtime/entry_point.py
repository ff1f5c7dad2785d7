"""The `forward` of a traced module: it has the model's signature, and calls the code that FX generated."""

import inspect
import traceback
from collections.abc import Callable
from inspect import Parameter
from types import FunctionType, TracebackType
from typing import Any, TypeAlias, cast

import torch
from torch import nn
from torch.fx import Graph, Node, Proxy
from torch.fx.node import map_arg

from fx_passes._torch_private.execution import compiles_regions
from tensorlike._internal import CodeWriter, with_signature

Function: TypeAlias = Callable[..., object]
STARS: dict[int, str] = {Parameter.VAR_POSITIONAL: "*", Parameter.VAR_KEYWORD: "**"}
# Not `inference_mode`, which dynamo mishandles, nor a level of `torch.func`.
_COMPILED: tuple[object, ...] = (torch.no_grad, torch.enable_grad, torch.set_grad_enabled, torch.autocast)
_FILE = "<tensorlike traced module>"


class Runner:
    """Runs one graph: `run` takes the module, and one value for each of the `parameters`."""

    def __init__(self, generated: Function, graph: Graph, signature: inspect.Signature | None) -> None:
        targets = [str(node.target) for node in graph.find_nodes(op="placeholder")]
        self.parameters: list[Parameter] = [] if signature is None else list(signature.parameters.values())
        if sorted(targets) != sorted(map(_starred, self.parameters)):  # an edit has changed the inputs
            self.parameters = list(inspect.signature(generated).parameters.values())[1:]
            targets = list(map(_starred, self.parameters))
        writer = CodeWriter(
            _tl_isinstance=isinstance,
            _tl_Proxy=Proxy,
            _tl_run=_tidy(generated, graph),
            _tl_replay=lambda module, values: _replay(module, graph, values),
        )
        if names := [target.lstrip("*") for target in targets]:
            is_traced = " or ".join(f"_tl_isinstance({name}, _tl_Proxy)" for name in names)
            writer.line(f"if {is_traced}: return _tl_replay(self, ({', '.join(names)},))")
        given = ["self", *(parameter.name for parameter in self.parameters)]
        self.run: Function = writer.function("run", given, f"_tl_run(self, {', '.join(targets)})", _FILE)

    def entry_point(self, call: Function) -> Function:
        """A `forward` with these parameters, which hands `call` what `run` takes."""
        this = Parameter("self", min([Parameter.POSITIONAL_OR_KEYWORD, *(p.kind for p in self.parameters)]))
        return _forward("return _tl_run({names})", [this, *self.parameters], _tl_run=call)


def checked_first(generated: Function, check: Function) -> Function:
    """A `forward` like the generated one, which begins by handing its module to `check`."""
    parameters = list(inspect.signature(generated).parameters.values())
    return _forward("_tl_check(self); return _tl_run({call})", parameters, _tl_check=check, _tl_run=generated)


def _forward(body: str, parameters: list[Parameter], **names: object) -> Function:
    return with_signature("def forward{signature}: " + body, parameters, _FILE, names)


def _starred(parameter: Parameter) -> str:
    return STARS.get(parameter.kind, "") + parameter.name


def _tidy(generated: Function, graph: Graph) -> Function:
    """Makes `generated` undo, after an error, its settings and the regions that no `with` encloses."""
    entries = graph.find_nodes(op="call_method", target="__enter__")
    sets_dtype = graph.find_nodes(op="call_function", target=torch.set_default_dtype)
    if not entries and not sets_dtype:
        return generated
    is_enclosed = "__enter__" not in cast(FunctionType, generated).__code__.co_names
    managers: list[str] = [] if is_enclosed else [node.args[0].name for node in entries]
    may_compile: bool = is_enclosed and not sets_dtype
    may_compile &= all(node.args[0].target in _COMPILED for node in entries)

    def run(*args: object, **kwargs: object) -> object:
        default_dtype = torch.get_default_dtype()
        try:
            return generated(*args, **kwargs)
        except BaseException as error:
            _leave_regions(managers, generated, error.__traceback__)
            torch.set_default_dtype(default_dtype)
            raise

    def call(*args: object, **kwargs: object) -> object:
        if not torch.compiler.is_dynamo_compiling():
            return run(*args, **kwargs)
        # Otherwise dynamo could lose the end of a region, and leave gradients off for good.
        disable: Callable[[Function], Function] = torch.compiler.disable
        return (generated if may_compile and compiles_regions() else disable(run))(*args, **kwargs)

    return call


def _leave_regions(managers: list[str], run: Any, trail: TracebackType | None) -> None:
    """Exits the managers that the failed run still holds: the generated code drops those that it has left."""
    frames = (frame for frame, _ in traceback.walk_tb(trail) if frame.f_code is run.__code__)
    variables = next((dict(frame.f_locals) for frame in frames), {})
    for name in reversed(managers):
        if variables.get(name) is not None:
            variables[name].__exit__(None, None, None)


def _replay(module: nn.Module, graph: Graph, values: tuple[object, ...]) -> object:
    """Hands the stock tracer the nodes. From the code, it would freeze whatever depends on no input."""
    tracer: Any = next(value for value in values if isinstance(value, Proxy)).tracer
    path = "" if module is getattr(tracer, "root", module) else tracer.path_of_module(module) + "."
    inputs = iter(values)
    results: dict[Node, Any] = {}
    for node in graph.nodes:
        args, kwargs = map_arg((node.args, node.kwargs), results.__getitem__)
        if node.op == "output":
            return args[0]
        if node.op == "placeholder":
            results[node] = next(inputs)
            continue
        target = path + node.target if node.op in ("get_attr", "call_module") else node.target
        results[node] = tracer.create_proxy(node.op, target, args, kwargs)
        if "stack_trace" in node.meta:
            results[node].node.meta["stack_trace"] = node.meta["stack_trace"]
    return None
