"""The `forward` of a traced module: it has the model's signature, and calls the code that FX generated."""

import inspect
import re
import traceback
from collections.abc import Callable
from inspect import Parameter
from types import TracebackType
from typing import Any

import torch
from torch import nn
from torch.fx import Graph, Node, Proxy
from torch.fx.node import map_arg

from fx_passes._torch_private import MEMBER_TABLES
from tensorlike import GuardError

STARS: dict[Any, str] = {Parameter.VAR_POSITIONAL: "*", Parameter.VAR_KEYWORD: "**"}
_LEAF_CALL: re.Pattern[str] = re.compile(
    r'^    (\w+) = (?:getattr\()*self(?:\.\w+|, "[^"]*"\))+\(', re.MULTILINE
)
_FORWARD = """\
def forward{signature}:
    if {is_traced}:
        return _tl_replay(self, ({names}))
    try:
        return _tl_run(self, {call})
    except BaseException as _tl_error:
        _tl_leave_regions(_tl_error.__traceback__)
        raise
"""


def entry_point(run: Callable[..., Any] | str, graph: Graph, signature: inspect.Signature | None) -> Any:
    """Wraps the generated `run`. Given text in its place, the result raises that."""
    targets = [str(node.target) for node in graph.find_nodes(op="placeholder")]
    parameters = [] if signature is None else list(signature.parameters.values())
    if sorted(targets) != sorted(STARS.get(parameter.kind, "") + parameter.name for parameter in parameters):
        # An edit has changed the inputs.
        generated = run if callable(run) else lambda self, *args, **kwargs: None
        parameters = list(inspect.signature(generated).parameters.values())[1:]
        targets = [STARS.get(parameter.kind, "") + parameter.name for parameter in parameters]
    bare = [
        parameter.replace(default=Parameter.empty, annotation=Parameter.empty) for parameter in parameters
    ]
    is_positional_only = bool(bare) and bare[0].kind is Parameter.POSITIONAL_ONLY
    this = Parameter("self", bare[0].kind if is_positional_only else Parameter.POSITIONAL_OR_KEYWORD)
    names = [target.lstrip("*") for target in targets]
    source = _FORWARD.format(
        signature=inspect.Signature([this, *bare]),
        is_traced=" or ".join(f"_tl_isinstance({name}, _tl_Proxy)" for name in names) or "False",
        names="".join(f"{name}, " for name in names),
        call=", ".join(targets),
    )
    managers = [
        node.args[0].name for node in graph.nodes if node.op == "call_method" and node.target == "__enter__"
    ]

    def refuse(*args: Any, **kwargs: Any) -> None:
        raise GuardError(run)

    namespace: dict[str, Any] = {
        "__name__": __name__,
        "_tl_isinstance": isinstance,
        "_tl_Proxy": Proxy,
        "_tl_run": (_uncompiled(run) if managers else run) if callable(run) else refuse,
        "_tl_replay": (lambda module, values: _replay(module, graph, values)) if callable(run) else refuse,
        "_tl_leave_regions": lambda trail: _leave_regions(managers, run, trail),
    }
    exec(compile(source, "<tensorlike traced module>", "exec"), namespace)  # only parameter names go into it
    forward = namespace["forward"]
    defaults = [parameter for parameter in parameters if parameter.default is not Parameter.empty]
    forward.__defaults__ = tuple(p.default for p in defaults if p.kind is not Parameter.KEYWORD_ONLY) or None
    forward.__kwdefaults__ = {p.name: p.default for p in defaults if p.kind is Parameter.KEYWORD_ONLY} or None
    return forward


def with_direct_lookups(run: Any, source: str, graph: Graph) -> Any:
    """`run` again, without `Module.__getattr__`, which costs a microsecond for each dot in a leaf's name."""
    paths: dict[str, str] = {node.name: str(node.target) for node in graph.nodes if node.op == "call_module"}
    if not paths:
        return run

    def direct(call: re.Match[str]) -> str:
        steps = (f".{MEMBER_TABLES[2]}[{name!r}]" for name in paths.get(call[1], "").split("."))
        return f"    {call[1]} = self{''.join(steps)}(" if call[1] in paths else call[0]

    made: dict[str, Any] = {}
    code = compile(_LEAF_CALL.sub(direct, source), run.__code__.co_filename, "exec", dont_inherit=True)
    exec(code, run.__globals__, made)
    return made["forward"]


def _uncompiled(run: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo loses a region that no `with` encloses, and would leave gradients off for good."""

    def call(*args: Any, **kwargs: Any) -> Any:
        compiler: Any = torch.compiler
        return (compiler.disable(run) if compiler.is_dynamo_compiling() else run)(*args, **kwargs)

    return call


def _leave_regions(managers: list[str], run: Any, trail: TracebackType) -> None:
    """A graph has no `with`. The generated code drops each context manager once it has left it."""
    frames = (
        frame for frame, _ in traceback.walk_tb(trail) if frame.f_code is getattr(run, "__code__", None)
    )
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
