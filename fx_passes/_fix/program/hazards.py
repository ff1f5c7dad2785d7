"""Goes through one function as the stock tracer would, and finds what its graph would silently lose."""

import ast
from collections.abc import Iterable

from fx_passes._fix.program import libraries
from fx_passes._fix.program.expressions import Evaluation, Program
from fx_passes._fix.program.held import Held, Proxied, Sure
from fx_passes._fix.program.values import library_names
from fx_passes._fix.program.visits import Stage, Visit
from fx_passes._fix.syntax import ORDERINGS, callee_of, method_name, path_of

_ESCAPES = (ast.Return, ast.Break, ast.Continue)


def _is_about_values(test: ast.expr) -> bool:
    """Whether this is a test that `fix` never converts, as `(x > 0).all()` is."""
    while isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        test = test.operand
    return method_name(test) in ("all", "any")


class FunctionWalk(Evaluation):
    def __init__(self, program: Program, visit: Visit) -> None:
        super().__init__(program, visit)
        self.first_checks: set[ast.stmt] = set()  # those that the tracer may meet while it is running
        self._exits: Stage = Stage.REFUSED
        given = [held for each, held in self._variables.items() if each != self._unit.receiver]
        self._may_have_a_proxy: bool = not given or any(held.traced for held in given)
        for decorator in self._unit.decorators:
            self._decorated(decorator)
        self._reach(self._solver.wrappers_of(self._unit), Proxied(self._may_have_a_proxy))
        self._block(self._unit.body)
        self.ending: Stage = min(self._exits, self._stage)

    def _decorated(self, decorator: ast.expr) -> None:
        values = self._solver[callee_of(decorator)]
        names = library_names(values)
        self.meets_a_guard |= any(map(libraries.is_guard, names))
        is_vouched_for = all(map(libraries.is_vouched_for, names))
        if not is_vouched_for:
            self._hazard(decorator, "may lose what {} does")
        if not (is_vouched_for and values and len(names) == len(values)):
            self._exits = Stage.RUNNING  # the wrapper may pass other arguments, or not call at all
            self._variables = {n: held._replace(sure=Sure.NOTHING) for n, held in self._variables.items()}

    def _block(self, body: Iterable[ast.stmt]) -> None:
        for statement in body:
            if self._stage is not Stage.REFUSED:
                self._statement(statement)

    def _decides(self, node: ast.stmt, test: ast.expr, is_check: bool) -> None:
        is_first = self._stage is Stage.RUNNING
        held = self._quietly(test) if is_check else self._held(test)
        # An object may keep a Proxy that it was given before.
        reads_itself = any(getattr(each, "id", "") == self._unit.receiver for each in ast.walk(test))
        if is_first and (held.traced or self._may_have_a_proxy or reads_itself):
            self.first_checks.add(node)
        sure = held.sure
        if sure >= Sure.DATA and (self._program.runs_asserts or not isinstance(node, ast.Assert)):
            is_convertible = is_check and not _is_about_values(test)
            stage = Stage.STOPPED if is_convertible or sure is Sure.MEASURE else Stage.REFUSED
            self._stage = max(self._stage, stage)

    def _perhaps(self, *blocks: list[ast.stmt]) -> None:
        """Exactly one of the blocks runs."""
        before, ends = self._variables, []
        stage, stages = self._stage, []
        for block in blocks:
            self._variables, self._stage = dict(before), stage
            self._block(block)
            stages.append(self._stage)
            if not (block and isinstance(block[-1], (ast.Return, ast.Raise))):
                ends.append(self._variables)
        self._variables, self._stage = dict(ends[0] if ends else before), min(stages)
        for name, held in (pair for end in ends[1:] for pair in end.items()):
            self._variables[name] = self._variables.get(name, held).merged(held)

    def _statement(self, node: ast.stmt) -> None:
        match node:
            case ast.Assert(test):
                self._decides(node, test, is_check=True)
            case ast.If(test, body, orelse):
                is_check = isinstance(body[-1], ast.Raise) or all(map(self._is_check, body + orelse))
                self._decides(node, test, is_check)
                escapes = (each for part in body for each in ast.walk(part) if isinstance(each, _ESCAPES))
                self._perhaps([] if isinstance(body[-1], ast.Raise) and not any(escapes) else body, orelse)
            case ast.Assign([ast.Tuple(targets)], ast.Tuple(sources)) if len(targets) == len(sources):
                for target, held in zip(targets, list(map(self._held, sources)), strict=True):
                    self._assign(target, held)
            case ast.Assign(targets, value):
                held = self._held(value)
                for target in targets:
                    self._assign(target, held)
                    held = self._held(target) if isinstance(target, ast.Name) else held
            case ast.AnnAssign(target, _, value) if value is not None:
                self._assign(target, self._held(value))
            case ast.AugAssign(ast.Name(name) as target, _, value):
                old, change = self._held(target), self._held(value)
                is_shared = old.holders - {name} and not old.is_collection
                if is_shared and self.hazard is None and not self._is_number(name):
                    self._hazard(node, "would not apply {} to all that shares the memory")
                self._assign(target, old._replace(traced=max(old.traced, change.traced), sure=Sure.NOTHING))
            case ast.AugAssign(target, _, value):
                self._assign(target, self._held(value))
            case ast.Delete(targets):
                for target in targets:
                    self._assign(target, Held())
            case ast.Return(value):
                self._returns(self._held(value))
                self._exits, self._stage = min(self._exits, self._stage), Stage.REFUSED
            case ast.Raise():  # at the top of a method it stands in for what an heir does
                self._stage = self._stage if node in self._unit.body else Stage.REFUSED
            case ast.Expr(ast.Call() as call):
                self._call(call, is_used=False)
            case ast.For(_, _, body, orelse) | ast.While(_, body, orelse):
                for _ in range(2):  # the second round sees what the first has left
                    if isinstance(node, ast.For):
                        self._assign(node.target, self._item(node.iter))
                    else:
                        self._held(node.test)
                    before = dict(self._variables)
                    self._perhaps(body, [])
                    if before.items() <= self._variables.items():
                        break
                self._perhaps(orelse, [])
            case ast.With(items, body):
                for item in items:
                    self._held(item.context_expr)
                    if "contextlib.nullcontext" not in self._solver[getattr(item.context_expr, "func", item)]:
                        self._hazard(item.context_expr, "would lose the region of {}")
                self._perhaps(body, []) if self._may_swallow(items) else self._block(body)
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                self._reach([self._unit.inner[node]])
            case ast.Import() | ast.ImportFrom() | ast.ClassDef() | ast.AnnAssign():
                pass
            case _:
                self._other(node)

    def _other(self, node: ast.stmt) -> None:
        for handler in getattr(node, "handlers", ()):
            if not isinstance(handler.body[-1], ast.Raise):
                self._hazard(handler, "would not keep {}")
        stage = self._stage
        for child in ast.iter_child_nodes(node):
            if isinstance(child, ast.stmt):
                self._statement(child)
            elif isinstance(child, (ast.ExceptHandler, ast.match_case)):
                self._perhaps(child.body, [])
            elif isinstance(child, ast.expr) and self._held(child).traced and isinstance(node, ast.Match):
                self._hazard(child, "would match a Proxy in place of {}")
            self._stage = stage  # a handler may catch the refusal

    def _may_swallow(self, items: list[ast.withitem]) -> bool:
        managers = [self._solver[getattr(each.context_expr, "func", each)] for each in items]
        return not all(names and all(str(name).startswith("torch.") for name in names) for names in managers)

    def _is_check(self, node: ast.stmt) -> bool:
        match node:
            case ast.If(_, body, orelse):
                return all(map(self._is_check, body + orelse))
            case ast.Expr(ast.Call(callee)):
                return any(map(libraries.is_guard, library_names(self._solver[callee])))
        return isinstance(node, (ast.Assert, ast.Raise, ast.Pass))

    def _is_number(self, name: str) -> bool:
        """Whether it is annotated as one, or Python branches on it, which no Proxy would survive."""
        given = [each.annotation for each in self._unit.arguments if each.arg == name and each.annotation]
        tests = [node.test for node in self._unit.nodes if isinstance(node, (ast.If, ast.While))]
        compared = [node for test in tests for node in ast.walk(test) if isinstance(node, ast.Compare)]
        ordered = [path_of(each.left) for each in compared if isinstance(each.ops[0], ORDERINGS)]
        return name in ordered or any(ast.unparse(each) in ("int", "float", "str") for each in given)
