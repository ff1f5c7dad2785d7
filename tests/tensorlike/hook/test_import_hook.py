import importlib
import importlib.resources
import inspect
import runpy
import sys
import textwrap
import traceback
import zipfile

import pytest
import torch

import fx_passes
import tensorlike as tl
from tests.support import reloaded

HEADER = """\
import abc, dataclasses, functools, typing
from collections.abc import Callable
from typing import Annotated, TYPE_CHECKING
import torch
from jaxtyping import Float
from torch import Tensor, nn
import tensorlike as tl
Row = Annotated[Tensor, tl.Spec("n")]
"""
DOUBLE = "def double(x: Row) -> Row:\n    return x * 2\n"
ROW, MATRIX = torch.ones(3), torch.ones(3, 2)


def forget():
    for name in [name for name in sys.modules if name.startswith("hooked")]:
        del sys.modules[name]
    importlib.invalidate_caches()


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))

    def write(body, name="hooked/model.py", future=False):
        file = tmp_path / name
        file.parent.mkdir(exist_ok=True, parents=True)
        file.write_text("from __future__ import annotations\n" * future + HEADER + textwrap.dedent(body))
        return file

    yield write
    forget()


@pytest.fixture(params=[False, True], ids=["evaluated", "postponed"])
def load(write, request):
    def load(body):
        write(body, future=request.param)
        with tl.install_import_hook("hooked"):
            return importlib.import_module("hooked.model")

    return load


def test_every_kind_of_definition_is_checked(load):
    module = load("""
        registry = []
        @registry.append
        def registered(x: Float[Tensor, "n"]): return x
        def outer(x):
            def inner(y: Row): return y
            return inner(x)
        def rows(x: Row): yield x
        if True:
            @torch.no_grad()
            def result(x) -> Row: return x
        class Net(nn.Module):
            def forward(self, x: Row): return x
            def __hidden(self, x: Row): return x
            @staticmethod
            def static(x: Row): return x
            @classmethod
            def of(cls, x: Row): return x
        @dataclasses.dataclass(frozen=True, slots=True)
        class Step:
            reward: Row
        class Subclass(Step): pass
    """)
    net = module.Net()
    calls = [*module.registry, module.outer, module.result, net, net._Net__hidden, net.static, net.of]
    for call in [*calls, module.Step, module.Subclass, lambda x: next(module.rows(x))]:
        call(ROW)
        with pytest.raises(tl.GuardError, match=r"expected \[n\], got f32\[3, 2\]"):
            call(MATRIX)


def test_what_has_no_spec_is_left_as_it_is(load):
    module = load("""
        def early(x: Tensor, other: "Later") -> Tensor: return x
        @typing.no_type_check
        def exempt(x: Row): return x
        class Later(nn.Module):
            @abc.abstractmethod
            def twin(self) -> "Later": ...
            def forward(self, x: Tensor) -> Tensor: return x + 1
    """)
    for function in (module.early, module.exempt, module.Later.twin, module.Later.forward):
        assert function.__code__.co_filename == module.__file__
    assert module.Later.twin.__isabstractmethod__
    assert module.exempt(MATRIX) is MATRIX


def test_it_agrees_with_checked_where_that_is_written(load):
    module = load("""
        @tl.checked
        def function(x: Row): return x
        @tl.checked
        class Net:
            def result(self, x) -> Row: return x
    """)
    for call in (module.function, module.Net().result):
        graph = torch.fx.symbolic_trace(lambda x: call(x))  # noqa: B023
        assert len(fx_passes.list_guards(graph)) == 1


@pytest.mark.parametrize(
    "annotation",
    ["Callable[[Row], Row]", "'Missing'", "list[typing.Iterator[Row]]", "Float[nn.Module, 'n']"],
)
def test_an_annotation_that_cannot_be_enforced_costs_only_itself(load, annotation):
    with pytest.warns(UserWarning, match="does not check an annotation of") as caught:
        module = load(f"""
            if TYPE_CHECKING:
                Missing = Row
            def apply(x: Row, other: {annotation}): return x
            @dataclasses.dataclass
            class Step:
                x: Row
                other: {annotation}
        """)
        module.apply(ROW, MATRIX), module.Step(ROW, MATRIX)
    assert {each.filename for each in caught} == {module.__file__}
    for call in (module.apply, module.Step):
        with pytest.raises(tl.GuardError):
            call(MATRIX, None)


@pytest.mark.filterwarnings("error")
def test_a_name_that_can_be_no_spec_need_not_resolve(load):
    module = load("""
        if TYPE_CHECKING:
            import not_installed
        def apply(x: Row, env: "not_installed.Env"): return x
    """)
    assert module.apply(ROW, MATRIX) is ROW


def test_hooked_code_traces_compiles_and_pickles(load):
    module = load("""
        class Net(nn.Module):
            def forward(self, x: Row) -> Row:
                def scaled(y: Tensor, config: Net) -> Tensor:
                    return y * 2
                return scaled(x, self)
    """)
    net = reloaded(module.Net())
    compiled = torch.compile(net, backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(ROW), ROW * 2)
    for traced in (torch.fx.symbolic_trace(net), fx_passes.trace(net, (ROW,))):
        torch.testing.assert_close(reloaded(traced)(torch.ones(5)), torch.full((5,), 2.0))
        with pytest.raises(tl.GuardError):
            reloaded(traced)(MATRIX)


def test_a_traced_loop_keeps_the_checks_of_an_inner_function(load):
    module = load("""
        def total(rows):
            def step(left: Row, right: Row) -> Row:
                return left * 2 + right
            result = rows[0]
            for row in rows:
                result = step(result, row)
            return result
    """)
    traced, rows = fx_passes.trace(module.total, (MATRIX,), paths="examples"), torch.rand(6, 4)
    torch.testing.assert_close(traced(rows), module.total(rows))
    with pytest.raises(tl.GuardError, match=r"left: expected \[n\]"):
        traced(torch.ones(3, 2, 2))


def test_lines_keep_their_numbers(write):
    body = 'def fail(x: Row):\n    """Fails."""\n    raise KeyError\n'
    body += "@dataclasses.dataclass\nclass A:\n    x: Row\n"
    file, first = write(body), HEADER.count("\n") + 1
    with tl.install_import_hook("hooked"):
        module = importlib.import_module("hooked.model")
    with pytest.raises(KeyError) as caught:
        module.fail(ROW)
    assert traceback.extract_tb(caught.tb)[-1][:2] == (str(file), first + 2)
    with pytest.raises(tl.GuardError, match=f"model.py:{first} in fail"):
        module.fail(MATRIX)
    assert module.fail.__doc__ == "Fails."
    assert inspect.getsourcelines(module.A)[1] == first + 3
    assert reloaded(module.fail) is module.fail


def test_cached_bytecode_neither_defeats_the_hook_nor_holds_it(write, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    write(DOUBLE)
    for is_hooked in (True, False, True, False):
        hook = tl.install_import_hook("hooked" if is_hooked else "hooked_elsewhere")
        module = importlib.import_module("hooked.model")
        hook.uninstall()
        assert (module.double.__code__.co_filename != module.__file__) == is_hooked
        forget()


def test_it_reaches_only_the_named_packages(write):
    for name in ("hooked/a/model.py", "hooked/ab.py", "hooked_too.py"):
        write(DOUBLE, name)
    with tl.install_import_hook(["hooked.a", "hooked_too"]), tl.install_import_hook("hooked.a"):
        inside, beside, single = map(importlib.import_module, ("hooked.a.model", "hooked.ab", "hooked_too"))
        script = runpy.run_module("hooked_too")
    beside.double(MATRIX)
    for function in (inside.double, single.double, script["double"]):
        with pytest.raises(tl.GuardError):
            function(MATRIX)


def test_a_package_may_hook_itself_and_lie_in_an_archive(write, tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "code.zip", "w") as archive:
        archive.writestr("hooked/__init__.py", HEADER + "tl.install_import_hook('hooked')\nfrom . import a\n")
        archive.writestr("hooked/a/__init__.py", HEADER + DOUBLE)
        archive.writestr("hooked/a/notes.txt", "kept")
    monkeypatch.syspath_prepend(tmp_path / "code.zip")
    with pytest.raises(tl.GuardError):
        importlib.import_module("hooked").a.double(MATRIX)
    assert importlib.resources.files("hooked.a").joinpath("notes.txt").read_text() == "kept"


def test_a_hook_that_comes_too_late_is_refused(write):
    write(DOUBLE)
    importlib.import_module("hooked.model")
    with pytest.raises(tl.SpecError, match=r"hooked\.model got imported before the hook"):
        tl.install_import_hook("hooked")


@pytest.mark.parametrize("packages", ["", "src/agents", [], [3], torch, "torch.nn", "a,b"])
def test_a_bad_name_is_refused(packages):
    with pytest.raises(tl.SpecError):
        tl.install_import_hook(packages)
