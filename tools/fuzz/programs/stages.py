"""The modules that are made of a program, and what each of them promises."""

import copy
import dataclasses
import io
import pickle
import random
import re
import tempfile
from collections.abc import Callable
from typing import Any, NamedTuple

import onnxruntime
import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.fx.proxy import TraceError

import fx_passes
from tensorlike import SpecError
from tools.fuzz.programs.auditing import audited
from tools.fuzz.programs.forms import ATTRIBUTES
from tools.fuzz.programs.observing import inputs_of
from tools.fuzz.programs.program import Program

EVERYTHING = ("result", "input", "state", "draws", "memory", "gradient")
# The stock tracer freezes Python state and draws, drops regions, and records `a += b` as `a = a + b`.
_BEYOND_THE_STOCK_TRACER = (
    r"self\.(?!fc|same|cell|helper)|CONFIG|rand|with |nonlocal|\b([abc]|pair\S+) [+*]= | is |\b(mask|flag|k=)"
)
# ONNX has its own generator.
_TORCH_DRAWS = r"torch\.rand|dropout"


class Stage(NamedTuple):
    name: str
    make: Callable[[Any, Program], Any]  # is given the module of the stage `source`, or else the model
    source: str = "trace"
    share: float = 1.0  # of the programs
    aspects: tuple[str, ...] = EVERYTHING
    tolerance: float = 0.0
    keeps_checks: bool = True
    runs_the_model: bool = False  # while it is made; any other stage must leave no mark on the model
    is_copy: bool = False  # it has state of its own, so changes to the model do not reach it
    is_foreign: bool = False  # a tool of torch's runs it, which may drop unused steps and fix sizes
    excludes: str = "(?!)"  # a pattern in the programs for which it promises nothing

    def covers(self, program: Program) -> bool:
        return not re.search(self.excludes, "\n".join(program.forward + program.helper))

    def takes(self, seed: int) -> bool:
        return random.Random(f"{self.name} {seed}").random() < self.share


def _traced(model: Any, program: Program) -> GraphModule:
    first, *others = [inputs_of(example) for example in program.examples]
    also = [
        dict(zip("xy", each.args, strict=True), **each.kwargs) if each.kwargs else each.args
        for each in others
    ]
    inputs_of(program.examples[0])  # seeds the draws
    return fx_passes.trace(model, first.args, first.kwargs, also=also, paths=program.paths)


def _stock(model: Any, program: Program) -> GraphModule:
    try:
        return torch.fx.symbolic_trace(program.model())
    except (TypeError, RuntimeError, ValueError) as error:
        raise TraceError(error) from error


def _reloaded(module: GraphModule, program: Program) -> GraphModule:
    loaded = pickle.loads(pickle.dumps(module))
    loaded.graph.eliminate_dead_code()
    for name, value in vars(program.model()).items():  # a file lacks what its graph never touches
        if name in ATTRIBUTES and not hasattr(loaded, name):
            setattr(loaded, name, value)
    return loaded


def _scripted(traced: GraphModule, program: Program) -> Any:
    return torch.jit.load(
        io.BytesIO(torch.jit.script(fx_passes.lower_guards(traced, "script")).save_to_buffer())
    )


def _exported(traced: GraphModule, program: Program) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        fx_passes.export(traced, path := f"{folder}/program.pt2")
        return torch.export.load(path).module()


def _in_onnx(_: GraphModule, program: Program) -> Callable[..., object]:
    program = dataclasses.replace(program, results=("a", "b", "c"))  # ONNX gives only tensors
    traced = _traced(program.model(), program)
    with tempfile.TemporaryDirectory() as folder:
        fx_passes.export(traced, path := f"{folder}/program.onnx")
        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, 1
        session = onnxruntime.InferenceSession(path, options)

    def run(x: Tensor, y: Tensor) -> object:
        return [torch.from_numpy(result) for result in session.run(None, {"x": x.numpy(), "y": y.numpy()})]

    return run


def _compiled(traced: GraphModule, program: Program) -> Any:
    torch.compiler.reset()
    return torch.compile(traced, backend="eager", dynamic=True)


def _pass(name: str, *args: object) -> Callable[[GraphModule, Program], Any]:
    return lambda traced, _: getattr(fx_passes, name)(traced, *args)


_NO_GRADIENTS = EVERYTHING[:-1]
_TENSORS = ("result[0]", "result[1]", "result[2]")
_SAVED: dict[str, Any] = {"is_copy": True, "is_foreign": True, "tolerance": 1e-4}
# An exported file takes its inputs by position, and only tensors among them can vary.
_EXPORTED = _SAVED | {"excludes": r"\b(mask|flag|k)\b"}
_ONNX = _SAVED | {"excludes": f"{_TORCH_DRAWS}|{_EXPORTED['excludes']}"}
STAGES = {
    stage.name: stage
    for stage in (
        Stage("trace", _traced, source=""),
        Stage("deepcopy", lambda traced, _: copy.deepcopy(traced), is_copy=True, share=0.05),
        Stage("pickle", _reloaded, is_copy=True, share=0.05),
        Stage("verify", audited, share=0.05, runs_the_model=True),
        Stage("prove_guards", _pass("prove_guards"), share=0.05),
        Stage("hoist_guards", _pass("hoist_guards"), share=0.05),
        Stage("optimize", _pass("optimize"), share=0.4),
        Stage("strip_guards", _pass("strip_guards"), share=0.15, keeps_checks=False),
        Stage("reuse_storage", _pass("reuse_storage"), share=0.25, aspects=_NO_GRADIENTS),
        Stage("lower fx", _pass("lower_guards", "fx"), share=0.15),
        Stage("lower fx, saved", _reloaded, "lower fx", share=0.2, aspects=("result", "input"), is_copy=True),
        Stage("optimize, lower fx", _pass("lower_guards", "fx"), "optimize", share=0.05),
        Stage("lower script", _scripted, share=0.03, aspects=("result", "input"), **_SAVED),
        Stage("lower export", _exported, share=0.006, aspects=("result", "input"), **_EXPORTED),
        Stage("lower onnx", _in_onnx, share=0.002, aspects=_TENSORS, **_ONNX),
        Stage("compile", _compiled, share=0.001, is_foreign=True, tolerance=1e-5),
        Stage("stock", _stock, source="", excludes=_BEYOND_THE_STOCK_TRACER, is_copy=True),
        Stage("stock, optimize", _pass("optimize"), "stock", share=0.25, is_copy=True),
        Stage(
            "stock, reuse_storage",
            _pass("reuse_storage"),
            "stock",
            share=0.25,
            aspects=_NO_GRADIENTS,
            is_copy=True,
        ),
        Stage("stock, lower fx", _pass("lower_guards", "fx"), "stock", share=0.25, is_copy=True),
    )
}
REFUSALS = (SpecError, TraceError)
