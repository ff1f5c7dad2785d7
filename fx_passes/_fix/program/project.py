"""What the rest of the project has to say about converting a check."""

import ast
import builtins
import functools
import os
from collections.abc import Iterable
from pathlib import Path

from fx_passes._fix.program.files import SourceFiles, connected, optimizing_launcher, root_of
from fx_passes._fix.program.heap import Heap
from fx_passes._fix.program.reliance import CheckReliance
from fx_passes._fix.program.solver import CallSolver
from fx_passes._fix.program.tracing import StockTracing
from fx_passes._fix.program.units import Unit


class Project:
    """The files around those that are converted. Each analysis is made when a check first needs it."""

    def __init__(self, sources: dict[Path, bytes], roots: Iterable[Path] = ()) -> None:
        self._sources = sources
        self.size: int = len(sources)
        self._roots: list[Path] = list(roots)

    @classmethod
    def around(cls, files: Iterable[Path]) -> "Project":
        given = [file.resolve() for file in files]
        roots = sorted({root_of(file) for file in {file.parent: file for file in given}.values()})
        return cls(connected(given, roots), roots)

    @functools.cached_property
    def _solver(self) -> CallSolver:
        return CallSolver(Heap(SourceFiles(self._sources)))

    @functools.cached_property
    def _tracing(self) -> StockTracing:
        return StockTracing(self._solver, runs_asserts=__debug__ and self._optimizer is None)

    @functools.cached_property
    def _reliance(self) -> CheckReliance:
        return CheckReliance(self._solver)

    @functools.cached_property
    def _optimizer(self) -> Path | None:
        return optimizing_launcher(self._roots, self._sources)

    @functools.cached_property
    def _has_nested_tensors(self) -> bool:
        return any(b"nested_tensor(" in source for source in self._sources.values())

    def _found(self, file: Path, check: ast.stmt) -> tuple[Unit, ast.AST]:
        """The check as it is in the project's own tree, with the unit that runs it."""
        place = (check.lineno, check.col_offset)
        return next(
            (unit, node)
            for unit in self._solver.heap.tops[file].walk()
            for node in unit.nodes
            if isinstance(node, type(check)) and (node.lineno, node.col_offset) == place
        )

    def objection(
        self, file: Path, check: ast.Assert | ast.If, believed: set[str], is_named: bool
    ) -> str | None:
        """Why the check has to stay. Its guard would take the parameters in `believed` for tensors."""
        unit, node = self._found(file, check)
        if reason := self._import_problem(file):
            return reason
        if unit in self._reliance.compiled:
            return "TorchScript or another compiler reads this code, and cannot read guards"
        if isinstance(check, ast.Assert) and (reason := self._switched_off(file)):
            return f"`python -O` skips it and would not skip a guard, and {reason}"
        if is_named and (self._has_nested_tensors or b"Uninitialized" in self._sources[file]):
            return "its guard would read a shape, and nested and uninitialized tensors, used here, have none"
        for caught, place in self._reliance.inspected.get(unit, {}).items():
            if _may_catch(caught, check):
                return f"{place} reads the error that it raises, and a guard's has more words"
        for name, place in self._reliance.other_types(unit).items() if believed else ():
            if name in believed:
                return f"{place} passes something else for `{name}` than the tensor that it is declared as"
        if (exposure := self._tracing.exposed.get(node)) is not None:
            title, hazard = exposure
            return (
                f"it may be all that keeps the stock tracer from {title}, where that tracer {hazard.problem} "
                f"({os.path.relpath(hazard.file)}:{hazard.line}); fx_passes.trace takes the model as it is"
            )
        return None

    def _import_problem(self, file: Path) -> str | None:
        if any((folder / "tensorlike.py").is_file() for folder in (file.parent, *self._roots)):
            return "the project has a module of its own named tensorlike"
        packages = [folder for folder in file.parents if folder in self._solver.heap.modules.files]
        return "tensorlike imports this package" if packages and packages[-1].name == "torch" else None

    def _switched_off(self, file: Path) -> str | None:
        if not __debug__ or self._optimizer is not None:
            return f"{self._optimizer.name if self._optimizer else 'this very run'} uses that option"
        return "this file reads `__debug__`" if b"__debug__" in self._sources[file] else None

    @functools.cached_property
    def starred(self) -> set[Path]:
        """The files whose names another imports with a star."""
        return {source for file in self._solver.heap.tops for source in self.star_sources(file)}

    def star_sources(self, file: Path) -> dict[Path, ast.Module]:
        """The modules of the project whose names a star import brings into this file."""
        heap = self._solver.heap
        places = (place for place in heap.get(heap.tops[file], "*") if isinstance(place, Path))
        return {top.file: heap.modules.trees[top.file] for top in map(heap.top_at, places) if top is not None}


def _may_catch(caught: str, check: ast.Assert | ast.If) -> bool:
    raised = getattr(check.body[-1], "exc", None) if isinstance(check, ast.If) else ast.Name("AssertionError")
    name = ast.unparse(getattr(raised, "func", raised) or ast.Name("?"))
    own, wanted = (getattr(builtins, each, None) for each in (name, caught))
    return not isinstance(own, type) or (isinstance(wanted, type) and issubclass(own, wanted))
