"""Writes Python functions: fast paths line by line, and wrappers with a given signature."""

import functools
import linecache
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from inspect import Parameter, Signature
from types import CodeType, FunctionType

_PASSED_AS: dict[object, str] = {
    Parameter.VAR_POSITIONAL: "*{0}",
    Parameter.KEYWORD_ONLY: "{0}={0}",
    Parameter.VAR_KEYWORD: "**{0}",
}


class CodeWriter:
    """The body of one function. Users' names and values go into it as constants, never as text."""

    def __init__(self, **names: object) -> None:
        self.lines: list[str] = []
        self._globals: dict[str, object] = names
        self._shared: dict[int, str] = {}
        self._depth = 0

    def constant(self, value: object) -> str:
        """A new global name for `value`."""
        name = f"c{len(self._globals)}"
        self._globals[name] = value
        return name

    def shared_constant(self, value: object) -> str:
        """The same name each time for one object."""
        return self._shared.get(id(value)) or self._shared.setdefault(id(value), self.constant(value))

    def line(self, text: str) -> None:
        self.lines.append(" " * self._depth + text)

    def reject(self, condition: str) -> None:
        self.line(f"if {condition}: return None")

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.line(header)
        self._depth += 1
        yield
        self._depth -= 1

    def function(
        self,
        name: str,
        parameters: Iterable[str],
        result: str,
        file: str,
        catching: Sequence[type[Exception]] = (),
    ) -> FunctionType:
        """Runs the lines and returns `result`, or None after one of the builtin errors in `catching`."""
        body = [*self.lines, f"return {result}"]
        if catching:
            errors = "".join(f"{error.__name__}, " for error in catching)
            body = ["try:", *(" " + line for line in body), f"except ({errors}): return None"]
        source = "\n ".join([f"def {name}({', '.join(parameters)}):", *body])
        return _with_own_code(_defined(source, file, self._globals))


def with_signature(
    template: str,
    parameters: Sequence[Parameter],
    file: str,
    values: Mapping[str, object],
    globals_: dict[str, object] | None = None,
) -> FunctionType:
    """The function that `template` defines, as in `def f{signature}: g(({names})); h({call})`.

    It reads `values` as its globals. Given other `globals_`, it has the values in a closure, and its source
    can be looked up under `file`.
    """
    source = template.format(
        signature=Signature([Parameter(each.name, each.kind) for each in parameters]),
        names="".join(f"{each.name}, " for each in parameters),
        call=", ".join(_PASSED_AS.get(each.kind, "{0}").format(each.name) for each in parameters),
    )
    if globals_ is None:
        function = _defined(source, file, dict(values))
    else:
        name = source.partition("(")[0].split()[-1]
        source = f"def make({', '.join(values)}):\n{textwrap.indent(source, '    ')}\n    return {name}\n"
        linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
        function = _defined(source, file, globals_)(**values)
    defaults = [each for each in parameters if each.default is not Parameter.empty]
    by_name = {each.name: each.default for each in defaults if each.kind is Parameter.KEYWORD_ONLY}
    function.__defaults__ = tuple(each.default for each in defaults if each.name not in by_name) or None
    function.__kwdefaults__ = by_name or None
    return _with_own_code(function)


def _with_own_code(function: FunctionType) -> FunctionType:
    """The interpreter tunes a code object to one set of globals, and dynamo counts its recompilations."""
    function.__code__ = function.__code__.replace()
    return function


def _defined(source: str, file: str, globals_: dict[str, object]) -> FunctionType:
    made: dict[str, FunctionType] = {}
    exec(_compiled(source, file), globals_, made)
    return made.popitem()[1]


@functools.lru_cache(maxsize=512)
def _compiled(source: str, file: str) -> CodeType:
    """Sizes and names are constants outside the source, so similar functions share their code."""
    return compile(source, file, "exec")
