"""Every kind of guard under every way that PyTorch captures or runs a model.

tests/tensorlike/nodes/test_capture.py runs each cell. Run this file to rewrite the table in docs/compile.md.
"""

import contextlib
import gc
import io
import os
import re
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any, NamedTuple
from unittest import mock

import torch
import torch.utils.checkpoint
from functorch.compile import aot_module, nop
from torch import Tensor, fx, nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.passes.shape_prop import ShapeProp
from torch.fx.passes.split_module import split_module

import tensorlike as tl
from tensorlike import Spec

DOCS = Path(__file__).parent.parent / "docs" / "compile.md"
Inputs = tuple[Any, Any]
Runner = Callable[[Any, Any], Any]


class Unguarded(nn.Module):
    """The control. It runs on every bad input below, so a rejection can only come from a guard."""

    def __init__(self) -> None:
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(2.0))

    def guard(self, x: Any, y: Any) -> None:
        pass

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        self.guard(x, y)
        return (x * self.scale).sum() + (x.sum() * y).sum()


class TypeGuard(Unguarded):
    def guard(self, x: Any, y: Any) -> None:
        tl.assert_is_tensor_like(y)


class ShapeGuard(Unguarded):
    def guard(self, x: Any, y: Any) -> None:
        tl.assert_shape(x, "batch 3")


class DimsGuard(Unguarded):
    def guard(self, x: Any, y: Any) -> None:
        dims = tl.Dims()
        dims.check(x, "batch _")
        dims.check(y, "batch")


class DtypeGuard(Unguarded):
    def guard(self, x: Any, y: Any) -> None:
        tl.assert_dtype(x, torch.float32)


class ValueGuard(Unguarded):
    def guard(self, x: Any, y: Any) -> None:
        tl.assert_finite(x)
        tl.assert_in_range(y, 0, 1)


class SizeCheck(Unguarded):
    def guard(self, x: Any, y: Any) -> None:
        tl.check(x.shape[1] % 2 == 1, "odd width, not {}", x.shape[1])


class TensorCheck(Unguarded):
    def guard(self, x: Any, y: Any) -> None:
        tl.check(x >= 0, "least of {} is {}", x.shape, x.min())


class Checked(Unguarded):
    @tl.checked
    def forward(
        self, x: Annotated[Tensor, Spec("batch 3", dtype="floating")], y: Annotated[Tensor, Spec("batch")]
    ) -> Annotated[Tensor, Spec("")]:
        return (x * self.scale).sum() + (x.sum() * y).sum()


def good(batch: int) -> Inputs:
    return torch.rand(batch, 3), torch.rand(batch)


class Column(NamedTuple):
    model: type[Unguarded]
    bad: Callable[[int], Inputs]
    words: str  # in the guard's own message
    reads_values: bool = False


COLUMNS = {
    "type": Column(TypeGuard, lambda n: (torch.rand(n, 3), 0.5), "y: expected a tensor"),
    "shape": Column(ShapeGuard, lambda n: (torch.rand(n, 6), torch.rand(n)), "x: expected [batch, 3]"),
    "Dims": Column(DimsGuard, lambda n: (torch.rand(n, 3), torch.rand(n + 1)), "y: expected [batch]"),
    "dtype": Column(
        DtypeGuard, lambda n: (torch.rand(n, 3).double(), torch.rand(n)), "x: expected dtype f32"
    ),
    "value": Column(ValueGuard, lambda n: (torch.rand(n, 3) / 0, torch.rand(n)), "x: expected finite", True),
    "check of sizes": Column(SizeCheck, lambda n: (torch.rand(n, 6), torch.rand(n)), "odd width"),
    "check of values": Column(TensorCheck, lambda n: (-torch.ones(n, 3), torch.rand(n)), "least of", True),
    "@checked": Column(Checked, lambda n: (torch.rand(n, 3), torch.rand(n + 1)), "y: expected [batch]"),
}


def compiled(
    backend: str, dynamic: bool | None, traced: bool = False
) -> Callable[[nn.Module, Inputs], Runner]:
    def capture(model: nn.Module, _: Inputs) -> Runner:
        counter = CompileCounterWithBackend(backend)
        target = fx.symbolic_trace(model) if traced else model
        runner = torch.compile(target, fullgraph=True, dynamic=dynamic, backend=counter)
        vars(runner)["compilations"] = counter
        return runner

    return capture


def exported(strict: bool, reloaded: bool = False) -> Callable[[nn.Module, Inputs], Runner]:
    def capture(model: nn.Module, inputs: Inputs) -> Runner:
        # DYNAMIC fails the export if the batch gets fixed; the other sizes are left to the guards.
        sizes = torch.export.Dim.DYNAMIC, torch.export.Dim.AUTO
        shapes = [sizes[: value.ndim] if isinstance(value, Tensor) else None for value in inputs]
        program = torch.export.export(model, inputs, dynamic_shapes=shapes, strict=strict)
        if reloaded:
            file = io.BytesIO()
            torch.export.save(program, file)
            program = torch.export.load(io.BytesIO(file.getvalue()))
        return program.module()

    return capture


def made_fx(mode: str) -> Callable[[nn.Module, Inputs], Runner]:
    def capture(model: nn.Module, inputs: Inputs) -> Runner:
        state = dict(model.named_parameters())
        graph = make_fx(lambda p, x, y: torch.func.functional_call(model, p, (x, y)), tracing_mode=mode)(
            state, *inputs
        )
        return lambda x, y: graph(state, x, y)

    return capture


def ahead_of_time(dynamic: bool) -> Callable[[nn.Module, Inputs], Runner]:
    def capture(model: nn.Module, inputs: Inputs) -> Runner:
        runner: Runner = aot_module(model, fw_compiler=nop, dynamic=dynamic)
        runner(*inputs)
        return runner

    return capture


def jit_reloaded(model: nn.Module, inputs: Inputs) -> Runner:
    jit: Any = torch.jit  # which torch leaves untyped
    runner: Runner = jit.load(io.BytesIO(jit.trace(model, inputs).save_to_buffer()))
    return runner


def vmapped(model: nn.Module, _: Inputs) -> Runner:
    return lambda x, y: torch.vmap(model, in_dims=(2, None))(torch.stack([x, x], 2), y)[0]


def inside(context: Callable[[], Any]) -> Callable[[nn.Module, Inputs], Runner]:
    return lambda model, _: context()(model)


def without_data(convert: Callable[[Tensor], Tensor]) -> Callable[[nn.Module, Inputs], Runner]:
    def capture(model: nn.Module, _: Inputs) -> Runner:
        state = {name: convert(parameter.detach()) for name, parameter in model.named_parameters()}
        return lambda *inputs: torch.func.functional_call(
            model, state, tuple(convert(value) if isinstance(value, Tensor) else value for value in inputs)
        )

    return capture


def checkpointed(model: nn.Module, _: Inputs) -> Runner:
    gc.collect()  # on torch 2.9 the hooks of a checkpoint that raised stay active until it is collected

    def run(x: Any, y: Any) -> Tensor:
        result: Tensor = torch.utils.checkpoint.checkpoint(model, x, y, use_reentrant=False)
        return result

    return run


def with_backward(runner: Runner) -> Runner:
    def run(x: Any, y: Any) -> Tensor:
        result: Tensor = runner(x, y)
        result.backward()
        return result

    return run


def split(model: nn.Module, _: Inputs) -> Runner:
    traced = fx.symbolic_trace(model)
    order = {node: index for index, node in enumerate(traced.graph.nodes)}
    parts: fx.GraphModule = split_module(traced, model, order.__getitem__, keep_original_order=True)
    parts.graph.eliminate_dead_code()
    parts.recompile()
    return parts


def feature_extractor(model: nn.Module, _: Inputs) -> Runner:
    from torchvision.models.feature_extraction import create_feature_extractor

    extractor = create_feature_extractor(model, {"add": "sum"})
    return lambda x, y: extractor(x, y)["sum"]


def data_parallel(model: nn.Module, _: Inputs) -> Runner:
    return with_backward(nn.parallel.DistributedDataParallel(model))


def sharded(model: nn.Module, _: Inputs) -> Runner:
    from torch.distributed.tensor import Shard, distribute_module, distribute_tensor, init_device_mesh

    mesh = init_device_mesh("cpu", (2,))
    distribute_module(model, mesh)

    def run(x: Any, y: Any) -> Tensor:
        # Columns for x: its local width is never 3, so only the global shape can pass.
        y = distribute_tensor(y, mesh, [Shard(0)]) if isinstance(y, Tensor) else y
        result: Tensor = model(distribute_tensor(x, mesh, [Shard(1)]), y).full_tensor()
        return result

    return run


class Row(NamedTuple):
    capture: Callable[[nn.Module, Inputs], Runner]
    # Fixes what is no tensor while capturing, so the example itself may have the wrong type.
    bakes_constants: bool = False
    fixes_shapes: bool = False
    has_data: bool = True
    processes: int = 1


ROWS = {
    "eager": Row(lambda model, _: model),
    "`symbolic_trace`": Row(lambda model, _: fx.symbolic_trace(model)),
    "compile, aot_eager, static": Row(compiled("aot_eager", False)),
    "compile, aot_eager, automatic": Row(compiled("aot_eager", None)),
    "compile, aot_eager, dynamic": Row(compiled("aot_eager", True)),
    "compile, inductor, static": Row(compiled("inductor", False)),
    "compile, inductor, dynamic": Row(compiled("inductor", True)),
    "traced, then compiled": Row(compiled("aot_eager", None, traced=True)),
    "export": Row(exported(strict=False), bakes_constants=True),
    "export, strict": Row(exported(strict=True), bakes_constants=True),
    "export, saved and loaded": Row(exported(strict=False, reloaded=True), bakes_constants=True),
    "`make_fx`, symbolic": Row(made_fx("symbolic"), bakes_constants=True),
    "`make_fx`, real": Row(made_fx("real"), bakes_constants=True, fixes_shapes=True),
    "`make_fx`, fake": Row(made_fx("fake"), bakes_constants=True, fixes_shapes=True),
    "`jit.trace`": Row(torch.jit.trace, bakes_constants=True),
    "`jit.trace`, saved and loaded": Row(jit_reloaded, bakes_constants=True),
    "`aot_module`, dynamic": Row(ahead_of_time(True), bakes_constants=True),
    "`aot_module`, static": Row(ahead_of_time(False), bakes_constants=True, fixes_shapes=True),
    "`vmap`": Row(vmapped),
    "`grad`": Row(lambda model, _: lambda x, y: torch.func.grad_and_value(model)(x, y)[1]),
    "`jacrev`": Row(
        lambda model, _: lambda x, y: torch.func.jacrev(lambda x: (model(x, y),) * 2, has_aux=True)(x)[1]
    ),
    "`functionalize`": Row(lambda model, _: torch.func.functionalize(model)),
    "meta tensors": Row(without_data(lambda tensor: tensor.to("meta")), has_data=False),
    "fake tensors": Row(without_data(FakeTensorMode().from_tensor), has_data=False),
    "autocast": Row(inside(lambda: torch.autocast("cpu"))),
    "`inference_mode`": Row(inside(torch.inference_mode)),
    "checkpointing": Row(lambda model, inputs: with_backward(checkpointed(model, inputs))),
    "checkpointing, compiled": Row(
        lambda model, inputs: with_backward(
            torch.compile(checkpointed(model, inputs), fullgraph=True, backend="aot_eager")
        )
    ),
    "`ShapeProp`": Row(lambda model, _: ShapeProp(fx.symbolic_trace(model)).propagate),
    "`Interpreter`": Row(lambda model, _: fx.Interpreter(fx.symbolic_trace(model)).run),
    "`Transformer`": Row(lambda model, _: fx.Transformer(fx.symbolic_trace(model)).transform()),
    "`split_module`, then dead-code elimination": Row(split),
    "`create_feature_extractor`": Row(feature_extractor),
    "DistributedDataParallel": Row(data_parallel, processes=2),
    "DTensor": Row(sharded, processes=2),
}


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def _rejection(run: Callable[[], object], words: str) -> str | None:
    try:
        with contextlib.redirect_stderr(io.StringIO()):  # torch.fx prints before it raises
            run()
    except Exception as error:  # noqa: BLE001 - which exception comes out is the finding
        if isinstance(error, tl.GuardError):
            assert words in str(error), str(error)
            return "ours"
        return "wrapped" if any(words in str(cause) for cause in _chain(error)) else "torch's"
    return None


def cell(row_name: str, column_name: str) -> str:
    """Runs one cell, fails an assertion if the guard falls short, and says how it rejects."""
    row, column = ROWS[row_name], COLUMNS[column_name]
    torch.manual_seed(0)
    torch.compiler.reset()
    control, guarded = row.capture(Unguarded(), good(4)), row.capture(column.model(), good(4))
    for batch in (4,) if row.fixes_shapes else (4, 7, 9) if "inductor" not in row_name else (4, 7):
        inputs = good(batch)
        result = guarded(*inputs)
        control(*inputs)
        if row.has_data:
            torch.testing.assert_close(result, Unguarded()(*inputs))
    if hasattr(guarded, "compilations"):
        assert guarded.compilations.frame_count <= vars(control)["compilations"].frame_count, "recompiled"

    bad = column.bad(4)
    if row.bakes_constants and column_name == "type":
        if row_name.startswith("`jit.trace`"):
            return "tensors only"
        row.capture(Unguarded(), bad)
        assert _rejection(lambda: row.capture(column.model(), bad), column.words) in ("ours", "wrapped")
    else:
        control(*bad)
    verdict = _rejection(lambda: guarded(*bad), column.words)
    if column.reads_values and not row.has_data:
        assert verdict is None
        return "passes"
    assert verdict is not None, "the bad input was accepted"
    return verdict


def _run_rank(rank: int, store: str, row_name: str, results: Any) -> None:
    torch.distributed.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    results.put({column: cell(row_name, column) for column in COLUMNS})
    torch.distributed.destroy_process_group()


def cells_in_two_processes(row_name: str, folder: Path) -> dict[str, str]:
    results = torch.multiprocessing.get_context("spawn").SimpleQueue()
    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo"):
        torch.multiprocessing.spawn(_run_rank, (str(folder / "store"), row_name, results), nprocs=2)
    verdicts: dict[str, str] = results.get()
    assert results.get() == verdicts
    return verdicts


def documented() -> dict[str, dict[str, str]]:
    """The table as docs/compile.md has it."""
    lines = _table_in(DOCS.read_text()).splitlines()[2:]
    rows = [[part.strip() for part in line.strip("|").split("|")] for line in lines]
    return {name: dict(zip(COLUMNS, verdicts, strict=True)) for name, *verdicts in rows}


def _table_in(page: str) -> str:
    found = re.search(r"^\| Captured or run with .*?\n(?=\n)", page, re.MULTILINE | re.DOTALL)
    assert found is not None
    return found[0]


def main() -> None:
    warnings.simplefilter("ignore")
    lines = [f"| Captured or run with | {' | '.join(COLUMNS)} |", "|---" * (len(COLUMNS) + 1) + "|"]
    for name, row in ROWS.items():
        with tempfile.TemporaryDirectory() as folder:
            verdicts = cells_in_two_processes(name, Path(folder)) if row.processes > 1 else {}
        lines.append(f"| {name} | {' | '.join(verdicts.get(c) or cell(name, c) for c in COLUMNS)} |")
        print(lines[-1], flush=True)
    page = DOCS.read_text()
    DOCS.write_text(page.replace(_table_in(page), "\n".join(lines) + "\n"))


if __name__ == "__main__":
    main()
