"""Where a guard stands in the user's code, and the error that it raises from there."""

import ast
import functools
import pkgutil
import sys
import weakref
from types import CodeType, FrameType
from typing import NamedTuple, TypeAlias, cast

from torch.compiler import is_dynamo_compiling

from tensorlike._base.errors import GuardError, SpecError
from tensorlike._base.limits import quoted
from tensorlike._base.sites import Site, author_of, frame_outside, is_ours, location
from tensorlike._base.torch_private import compile_time, dynamo_stack

# A call that has not been looked up in the source yet: the caller's code and instruction offset.
CallSite: TypeAlias = tuple[CodeType, int]
# An `Origin` as a node holds it: a plain tuple, which may lack the fields that are at their default.
StoredOrigin: TypeAlias = tuple[str | int | None, ...]

_UNNAMED = "value"
_LONGEST_LABEL = 60
_error_classes: weakref.WeakValueDictionary[str, type[BaseException]] = weakref.WeakValueDictionary()


class Origin(NamedTuple):
    """Where a guard stands, and how it fails. The order of the fields is a stored format."""

    label: str = ""  # the guarded value, as the user wrote it
    file: str = ""
    line: int = 0
    function: str = ""
    module: str = ""  # the qualified name of the submodule that was running when it was traced
    message: str | None = None
    error: str | None = None  # "module:qualified.name" of the class to raise

    @staticmethod
    def of(stored: StoredOrigin) -> "Origin":
        return Origin(*cast(Origin, stored))

    @staticmethod
    def at(site: Site, label: str = "", message: str | None = None) -> "Origin":
        return Origin(label, site.file, site.line, site.function, "", message)

    @property
    def site(self) -> Site:
        return Site(self.file, self.line, self.function)

    def stored(self) -> StoredOrigin:
        """Without the trailing fields that are at their default."""
        fields, defaults = list(self), Origin()
        while len(fields) > 1 and fields[-1] == defaults[len(fields) - 1]:
            fields.pop()
        return tuple(fields)

    def named(self, label: str) -> "Origin":
        return Origin(label, *self[1:])

    def failure(self, problem: str, assumed: bool = False) -> BaseException:
        """The exception to raise when the guard fails."""
        lines = [self.label + ": " + problem if self.label else problem]
        if self.message is not None:
            lines.append("  " + self.message)
        if self.file:
            where = location(self.file, self.line, self.function)
            lines.append(("  assumed at " if assumed else "  guard at ") + where)
        error = GuardError if self.error is None else error_class(self.error)
        return error("\n".join(lines))


@compile_time()
def error_name(error: object) -> str:
    """The text under which a node stores an exception class."""
    if not (isinstance(error, type) and issubclass(error, BaseException)):
        raise SpecError(f"error must be an exception class, got {quoted(error)}")
    name = f"{error.__module__}:{error.__qualname__}"
    if _error_classes.setdefault(name, error) is not error:  # defined again, as in a function or notebook
        name += f"#{id(error)}"
        _error_classes[name] = error
    return name


@compile_time()
def error_class(name: str) -> type[BaseException]:
    """The class behind `error_name`. The guard still rejects, as GuardError, if the class is gone."""
    if name in _error_classes:
        return _error_classes[name]
    try:
        found = pkgutil.resolve_name(name.partition("#")[0])
    except (ImportError, AttributeError, ValueError):
        return GuardError
    return found if isinstance(found, type) and issubclass(found, BaseException) else GuardError


def caller(
    guard: str,
    argument: int | None,
    message: str | None = None,
    error: object = None,
    start: FrameType | None = None,
) -> Origin:
    """The origin of the running call to `guard`, labelled with the source of one of its arguments."""
    if message is not None and not isinstance(message, str):
        raise SpecError(f"message must be text, got {type(message).__name__}")
    if is_dynamo_compiling():
        label, file, line, function = _compiled_site(guard, argument)
    else:
        # `dataclasses.replace` or a collate function may have built the record that is being validated.
        frame = frame_outside(start or sys._getframe(1), _is_not_users if guard == "validate" else is_ours)
        code = frame.f_code
        label, file, line, function = _site(code.co_filename, code, frame.f_lasti, guard, argument)
    return Origin(label, file, line, function, "", message, None if error is None else error_name(error))


def _is_not_users(file: str) -> bool:
    return author_of(file) in ("tensorlike", "library", "torch")


def written_call(frame: FrameType, guard: str) -> ast.Call | None:
    """The call of `guard` that a frame is making, if its source can be found."""
    return _call_at(frame.f_code.co_filename, frame.f_code, frame.f_lasti, guard)


def label_of(who: str | CallSite) -> str:
    """The label of whatever bound a name. `Dims.check` looks its own up only when a message needs it."""
    return who if isinstance(who, str) else _site(who[0].co_filename, *who, "check", 0)[0]


@compile_time()
def _compiled_site(guard: str, argument: int | None) -> tuple[str, str, int, str]:
    frames = [frame for frame in dynamo_stack() if not is_ours(frame.filename)]
    site = Site(frames[-1].filename, frames[-1].lineno or 0, frames[-1].name) if frames else Site()
    return _label(_call_in(site, None, guard), argument), site.file, site.line, site.function


# The file is part of the key because equal code objects can come from different files.
@functools.lru_cache(maxsize=4096)
def _site(
    file: str, code: CodeType, offset: int, guard: str, argument: int | None
) -> tuple[str, str, int, str]:
    site = _running(code, offset)[0]
    call = None if argument is None else _call_at(file, code, offset, guard)
    return _label(call, argument), file, site.line, site.function


@functools.lru_cache(maxsize=4096)
def _call_at(file: str, code: CodeType, offset: int, guard: str) -> ast.Call | None:
    return _call_in(*_running(code, offset), guard)


def _running(code: CodeType, offset: int) -> tuple[Site, tuple[int | None, int] | None]:
    """The line of an instruction, and where its expression ends."""
    line = next((line for start, end, line in code.co_lines() if start <= offset < end), None)
    site, end = Site.of_code(code, line), None
    if sys.version_info >= (3, 11):
        _, end_line, _, end_column = list(code.co_positions())[offset // 2]
        end = None if end_column is None else (end_line, end_column)
    return site, end


def _call_in(site: Site, end: tuple[int | None, int] | None, guard: str) -> ast.Call | None:
    calls = [
        call
        for call in site.calls()
        if ((call.end_lineno, call.end_col_offset) == end if end else ast.unparse(call.func).endswith(guard))
    ]
    return calls[0] if len(calls) == 1 else None


def _label(call: ast.Call | None, argument: int | None) -> str:
    if argument is None:
        return ""
    if call is None:
        return _UNNAMED
    first_keywords = [word.value for word in call.keywords if word.arg in ("x", "something")]
    written = call.args or first_keywords
    if argument >= len(written) or any(isinstance(node, ast.Starred) for node in written[: argument + 1]):
        return f"argument {argument + 1}"
    text = ast.unparse(written[argument])
    return text if len(text) <= _LONGEST_LABEL else text[: _LONGEST_LABEL - 3] + "..."
