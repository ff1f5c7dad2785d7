"""Guards under compile, export, torch.func and torch's FX tools."""

import dataclasses
import io
import logging
import subprocess
import sys
from typing import Annotated

import pytest
import torch
from torch import Tensor, nn
from torch._dynamo.testing import CompileCounter
from torch.export import Dim, export

import tensorlike as tl
from tensorlike import GuardError, Spec, SpecError
from tools import capture_matrix as matrix

pytestmark = pytest.mark.filterwarnings("ignore")
# Which layer reports a failed guard varies between torch releases; that it is rejected does not.
REJECTED = {"ours": "rejected", "wrapped": "rejected", "torch's": "rejected"}


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch.compiler.reset()


def as_documented(row, column, verdict):
    documented = matrix.documented()[row][column]
    return REJECTED.get(verdict, verdict) == REJECTED.get(documented, documented)


@pytest.mark.parametrize("column", matrix.COLUMNS)
@pytest.mark.parametrize("row", [name for name, row in matrix.ROWS.items() if row.processes == 1])
def test_matrix(row, column):
    if "feature_extractor" in row:
        pytest.importorskip("torchvision")
    assert as_documented(row, column, matrix.cell(row, column))


@pytest.mark.parametrize("row", [name for name, row in matrix.ROWS.items() if row.processes == 2])
def test_matrix_in_two_processes(row, tmp_path):
    assert matrix.cells_in_two_processes(row, tmp_path) == matrix.documented()[row]


def test_the_matrix_notices_a_guard_that_does_nothing(monkeypatch):
    monkeypatch.setitem(matrix.COLUMNS, "shape", matrix.COLUMNS["shape"]._replace(model=matrix.Unguarded))
    with pytest.raises(AssertionError, match="bad input was accepted"):
        matrix.cell("export", "shape")


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, y):
        self.function(x, y)
        return x.sum() + y.sum()


@tl.checked
@dataclasses.dataclass
class Pair:
    x: Annotated[Tensor, Spec("n 3")]
    y: Annotated[Tensor, Spec("n")]


@tl.checked
def uses_current(x: Annotated[Tensor, Spec("n 3")], y):
    tl.Dims.current().check(y, "n")
    return x.view(tl.Dims.current()["n"], -1)


@tl.checked
def takes_containers(xs: list[Annotated[Tensor, Spec("n ...")]], *, mask: "Later | None" = None):
    return xs


Later = Annotated[Tensor, Spec("n")]
ROWS_OF_THREE = Spec("n 3", dtype="floating", device="cpu", low=0.0, high=1.5)


def longer_y():
    return torch.rand(4, 3), torch.rand(5)


def wider_x():
    return torch.rand(4, 5), torch.rand(4)


def larger_x():
    return torch.rand(4, 3) + 20, torch.rand(4)


def double_x():
    return torch.rand(4, 3).double(), torch.rand(4)


def deeper_y():
    return torch.rand(4, 3), torch.rand(4, 2, 2)


FORMS = {
    "tuple shape": (lambda x, y: tl.assert_shape(y, (x.shape[0],)), longer_y),
    "torch.Size": (lambda x, y: tl.assert_shape(y, x.shape[:1]), longer_y),
    "variadic": (lambda x, y: tl.assert_shape(x, "*lead 3"), wider_x),
    "alternatives": (lambda x, y: tl.assert_shape(x, "n 2 | n 3 | n 3 1"), wider_x),
    "arithmetic": (lambda x, y: tl.Dims(k=2).check(x, "#n k+1"), wider_x),
    "rank": (lambda x, y: tl.assert_rank(y, (1, 2)), deeper_y),
    "same shape": (lambda x, y: tl.assert_same_shape(x[:, 0], y), longer_y),
    "broadcastable": (lambda x, y: tl.assert_broadcastable(x, y[:, None]), longer_y),
    "dtype of another": (lambda x, y: tl.assert_dtype(x, y.dtype, error=TypeError), double_x),
    "global Spec": (lambda x, y: tl.assert_matches(x, ROWS_OF_THREE), larger_x),
    "inline Spec": (lambda x, y: tl.assert_matches(x, Spec("n 3", high=1.5), message="no"), larger_x),
    "size as bound": (lambda x, y: tl.assert_in_range(x, 0, x.shape[0] - 1), larger_x),
    "tensor as bound": (lambda x, y: tl.assert_in_range(x, None, y[:, None] + 1), larger_x),
    "probabilities": (lambda x, y: tl.assert_probabilities(x.softmax(0) * (x < 9), dim=0), larger_x),
    "device and None": (
        lambda x, y: tl.assert_shape(tl.assert_device(tl.assert_not_none(x), x.device), "_ 3", optional=True),
        wider_x,
    ),
    "dataclass": (Pair, longer_y),
    "Dims.current": (uses_current, longer_y),
    "containers": (lambda x, y: takes_containers([x, x], mask=y), longer_y),
}
CAPTURES = (
    "compile, aot_eager, dynamic",
    "export",
    "export, strict",
    "`make_fx`, symbolic",
    "`jit.trace`",
    "`vmap`",
)


@pytest.mark.parametrize("capture", CAPTURES)
@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_guard_is_captured(form, capture):
    function, bad = FORMS[form]
    run = matrix.ROWS[capture].capture(Calls(function), matrix.good(4))
    for batch in (4, 7):
        x, y = matrix.good(batch)
        torch.testing.assert_close(run(x, y), x.sum() + y.sum())
    assert Calls(lambda x, y: None)(*bad()).isfinite()
    with pytest.raises((AssertionError, RuntimeError, TypeError)):
        run(*bad())


@pytest.mark.parametrize("capture", [name for name, row in matrix.ROWS.items() if row.bakes_constants])
def test_a_check_that_the_tool_decided_rejects_what_it_may_not_hold_for(capture):
    model = Calls(lambda x, y: tl.check(x.dtype == torch.float32 and y.dim() == 1, "single precision"))
    run = matrix.ROWS[capture].capture(model, matrix.good(4))
    for batch in (4,) if matrix.ROWS[capture].fixes_shapes else (4, 7):
        assert run(*matrix.good(batch)).isfinite()
    with pytest.raises((AssertionError, RuntimeError), match=r"single precision|dtype mismatch"):
        run(*double_x())
    with pytest.raises((AssertionError, RuntimeError)):
        run(*deeper_y())


@pytest.mark.parametrize("capture", ["export", "export, strict", "`aot_module`, static", "`jit.trace`"])
def test_guards_alone_in_a_region_are_kept(capture):
    def guards(x, y):
        with torch.no_grad():
            tl.assert_in_range(x, 0, 1)
        with torch.autocast("cpu"):
            tl.assert_in_range(y, 0, 1)

    run, (x, y) = matrix.ROWS[capture].capture(Calls(guards), matrix.good(4)), matrix.good(4)
    for bad in ((x + 2, y), (x, y + 2)):
        with torch.enable_grad(), pytest.raises((GuardError, RuntimeError), match="expected values"):
            run(*bad)


def test_a_schema_is_in_a_jit_trace():
    schema = tl.Schema({"x": "f32[n 3]", "y": "f32[n]"})
    run = torch.jit.trace(lambda x, y: schema.validate({"x": x, "y": y})["x"] + 1, matrix.good(4))
    assert run(*matrix.good(7)).shape == (7, 3)
    with pytest.raises(RuntimeError, match="n is 4"):
        run(*longer_y())


class Selects(nn.Module):
    def forward(self, x, y):
        dims = tl.Dims()
        first, second = dims.check(x[x[:, 0] > 0], "n 3"), dims.check(y[y > 0], "n")
        tl.check(first.shape[0] < 4, "too many: {}", first.shape[0])
        return first.sum() + second.sum()


def signs(*positive):
    return torch.tensor(positive, dtype=torch.float32) - 0.5


@pytest.mark.parametrize(
    "how", ["export", "export, strict", "export, saved and loaded", "compile, aot_eager, dynamic"]
)
def test_sizes_that_depend_on_data(how):
    def inputs(x, y):
        return x[:, None].repeat(1, 3), y

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        run = matrix.ROWS[how].capture(Selects(), inputs(signs(1, 0, 1, 0), signs(0, 1, 1, 0)))
        assert run(*inputs(signs(1, 0, 0, 0, 0), signs(0, 0, 0, 0, 1))) == 2
        with pytest.raises(RuntimeError, match=r"assertion failed|expected"):
            run(*inputs(signs(1, 1, 0, 0, 0), signs(0, 0, 0, 0, 1)))
        with pytest.raises(RuntimeError, match=r"assertion failed|too many"):
            run(*inputs(signs(1, 1, 1, 1, 0), signs(0, 1, 1, 1, 1)))


def test_without_fullgraph_the_error_is_ours_in_full():
    run = torch.compile(matrix.DimsGuard(), backend="eager")
    run(*matrix.good(4))
    with pytest.raises(GuardError, match=r"batch is 4, set by x \(f32\[4, 3\]\)"):
        run(*longer_y())


def test_a_compiled_value_guard_names_the_users_line():
    run = torch.compile(matrix.ValueGuard(), backend="eager", fullgraph=True)
    with pytest.raises(GuardError, match=r"x: expected finite(.|\n)*capture_matrix.py:\d+ in guard"):
        run(torch.rand(4, 3) / 0, torch.rand(4))


def test_guards_are_not_compiled_one_by_one_after_a_graph_break(caplog):
    @tl.checked
    def run(x: Annotated[Tensor, Spec("_")]):
        for size in range(1, 20):
            torch._dynamo.graph_break()
            tl.assert_finite(tl.assert_shape(x[:size], (size,)))
            tl.Dims().check(x[:size], "n")

    counter = CompileCounter()
    logger = logging.getLogger("torch._dynamo")
    logger.addHandler(caplog.handler)
    try:
        torch.compile(run, backend=counter)(torch.rand(20))
    finally:
        logger.removeHandler(caplog.handler)
    assert counter.frame_count == 0
    assert "recompile_limit" not in caplog.text


def test_compiled_code_follows_the_level():
    run = torch.compile(matrix.ValueGuard(), backend="eager", fullgraph=True)
    bad = torch.rand(4, 3) / 0, torch.rand(4)
    with tl.set_level("metadata"):
        assert run(*bad).isinf()
    with pytest.raises(GuardError):
        run(*bad)


def test_an_exported_program_checks_rank():
    program = export(Calls(lambda x, y: tl.assert_rank(y, 1)), matrix.good(4)).module()
    with pytest.raises((RuntimeError, AssertionError)):
        program(torch.rand(4, 3), torch.rand(4, 1))


def test_an_exported_program_loads_in_a_fresh_process(tmp_path):
    shapes = ({0: Dim.DYNAMIC}, {0: Dim.DYNAMIC})
    torch.export.save(export(matrix.ValueGuard(), matrix.good(4), dynamic_shapes=shapes), tmp_path / "m.pt2")
    script = (
        "import torch, tensorlike; torch.export.load('m.pt2').module()(torch.ones(5, 3) / 0, torch.ones(5))"
    )
    run = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert "GuardError: x: expected finite values, got 15 of 15" in run.stderr


def scriptable(x: Tensor) -> Tensor:
    return tl.assert_finite(x)


@pytest.mark.parametrize(
    "source", [scriptable, uses_current, matrix.Checked(), matrix.ShapeGuard(), matrix.DimsGuard()]
)
def test_scripting_guarded_source_fails_loudly(source):
    with pytest.raises(Exception) as caught:
        torch.jit.save(torch.jit.script(source), io.BytesIO())
    if not isinstance(source, nn.Module):
        assert "lower_guards" in str(caught.value)


def test_sparse_tensors_have_metadata_but_refuse_value_guards():
    for sparse in (torch.eye(3).to_sparse(), torch.eye(3).to_sparse_csr()):
        assert tl.assert_dtype(tl.assert_shape(sparse, "n n"), "f32") is sparse
        with pytest.raises(GuardError):
            tl.assert_shape(sparse, "n 4")
        with pytest.raises(SpecError, match=r"sparse.*to_dense"):
            tl.assert_finite(sparse)


def test_quantized_tensors_are_checked_by_their_real_values():
    quantized = torch.quantize_per_tensor(torch.tensor([0.0, 0.5]), 0.1, 100, torch.quint8)
    tl.assert_dtype(tl.assert_in_range(quantized, 0, 1), "quantized")
    with pytest.raises(GuardError, match=r"\[1\] = 0.5"):
        tl.assert_in_range(quantized, 0, 0.2)


def test_nested_tensors():
    parts = [torch.ones(2, 3), torch.ones(4, 3)]
    jagged, strided = (
        torch.nested.nested_tensor(parts, layout=kind) for kind in (torch.jagged, torch.strided)
    )
    tl.assert_same_shape(tl.assert_shape(jagged, "2 ragged 3"), jagged * 2)
    with pytest.raises(GuardError):
        tl.assert_shape(jagged, "2 4 3")
    tl.assert_dtype(strided, "f32")
    with pytest.raises(SpecError, match="has no shape"):
        tl.assert_shape(strided, "2 _ 3")
    for nested in (jagged, strided):
        with pytest.raises(SpecError, match="nested"):
            tl.assert_finite(nested)


def test_a_value_guard_reads_the_device_once_and_a_metadata_guard_never():
    reads = []

    class Spy(Tensor):
        is_cpu = False

        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            if function.__name__ in (
                "item",
                "tolist",
                "nonzero",
                "cpu",
                "numpy",
                "__bool__",
                "__int__",
                "__float__",
            ):
                reads.append(function.__name__)
            return super().__torch_function__(function, types, args, kwargs)

    x = torch.eye(3).as_subclass(Spy)
    tl.assert_matches(x, Spec("n n", dtype="f32", device="cpu"))
    assert reads == []
    tl.assert_matches(
        x, Spec(finite=True, low=0, high=(1, 1, 1), one_of=(0, 1), one_hot=True, probabilities=True)
    )
    assert reads == ["tolist"]
