"""The `forward` of a traced module: it has the model's signature, and calls the code that FX generated."""

import inspect
import traceback
from collections.abc import Callable
from inspect import Parameter
from types import TracebackType
from typing import Any

import torch
from torch import nn
from torch.fx import Graph, Node, Proxy
from torch.fx.node import map_arg

STARS: dict[int, str] = {Parameter.VAR_POSITIONAL: "*", Parameter.VAR_KEYWORD: "**"}
_RUN = """\
def run(self, {names}):
    if {is_traced}:
        return _tl_replay(self, ({names}))
    return _tl_run(self, {call})
"""
_FORWARD = """\
def forward{signature}:
    return _tl_run(self, {names})
"""


def runner(
    generated: Callable[..., Any], graph: Graph, signature: inspect.Signature | None, replays: bool = True
) -> Any:
    """A function of the module and of one value for each of its `parameters`, which runs the graph."""
    targets = [str(node.target) for node in graph.find_nodes(op="placeholder")]
    parameters = [] if signature is None else list(signature.parameters.values())
    if sorted(targets) != sorted(STARS.get(parameter.kind, "") + parameter.name for parameter in parameters):
        # An edit has changed the inputs.
        parameters = list(inspect.signature(generated).parameters.values())[1:]
        targets = [STARS.get(parameter.kind, "") + parameter.name for parameter in parameters]
    names = [target.lstrip("*") for target in targets]
    source = _RUN.format(
        is_traced=" or ".join(f"_tl_isinstance({name}, _tl_Proxy)" for name in names if replays) or "False",
        names="".join(f"{name}, " for name in names),
        call=", ".join(targets),
    )
    run = _defined(
        source,
        _tl_isinstance=isinstance,
        _tl_Proxy=Proxy,
        _tl_run=_tidy(generated, graph) if replays else generated,
        _tl_replay=lambda module, values: _replay(module, graph, values),
    )["run"]
    run.names, run.parameters = names, parameters
    return run


def entry_point(call: Any, run: Any) -> Any:
    """Gives `call` the signature that `run`, a result of `runner`, stands for."""
    parameters: list[Parameter] = run.parameters
    bare = [
        parameter.replace(default=Parameter.empty, annotation=Parameter.empty) for parameter in parameters
    ]
    is_positional_only = bool(bare) and bare[0].kind is Parameter.POSITIONAL_ONLY
    this = Parameter("self", bare[0].kind if is_positional_only else Parameter.POSITIONAL_OR_KEYWORD)
    source = _FORWARD.format(signature=inspect.Signature([this, *bare]), names=", ".join(run.names))
    forward = _defined(source, _tl_run=call)["forward"]
    defaults = [parameter for parameter in parameters if parameter.default is not Parameter.empty]
    forward.__defaults__ = tuple(p.default for p in defaults if p.kind is not Parameter.KEYWORD_ONLY) or None
    forward.__kwdefaults__ = {p.name: p.default for p in defaults if p.kind is Parameter.KEYWORD_ONLY} or None
    return forward


def _defined(source: str, **namespace: Any) -> dict[str, Any]:
    exec(compile(source, "<tensorlike traced module>", "exec"), namespace)  # only parameter names go into it
    return namespace


def _tidy(generated: Callable[..., Any], graph: Graph) -> Callable[..., Any]:
    """A graph has no `with` and no `finally`, so this undoes its regions and settings after an error."""
    managers: list[str] = [
        node.args[0].name for node in graph.nodes if node.op == "call_method" and node.target == "__enter__"
    ]
    if not managers and not graph.find_nodes(op="call_function", target=torch.set_default_dtype):
        return generated

    def run(*args: Any, **kwargs: Any) -> Any:
        default_dtype = torch.get_default_dtype()
        try:
            return generated(*args, **kwargs)
        except BaseException as error:
            _leave_regions(managers, generated, error.__traceback__)
            torch.set_default_dtype(default_dtype)
            raise

    def call(*args: Any, **kwargs: Any) -> Any:
        # Dynamo loses a region that no `with` encloses, and would leave gradients off for good.
        compiler: Any = torch.compiler
        return (compiler.disable(run) if compiler.is_dynamo_compiling() else run)(*args, **kwargs)

    return call


def _leave_regions(managers: list[str], run: Any, trail: TracebackType | None) -> None:
    """The generated code drops each context manager once it has left it."""
    frames = (frame for frame, _ in traceback.walk_tb(trail) if frame.f_code is run.__code__)
    variables: dict[str, Any] = next((dict(frame.f_locals) for frame in frames), {})
    for name in reversed(managers):
        if variables.get(name) is not None:
            variables[name].__exit__(None, None, None)


def _replay(module: nn.Module, graph: Graph, values: tuple[Any, ...]) -> Any:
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
