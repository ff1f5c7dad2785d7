"""Tells what kind of failure an exception is, and at which of the user's lines."""

import ast
import dis
import functools
import re
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Literal, NamedTuple, TypeAlias

from fx_passes._check.functions import function_of
from fx_passes._check.inputs.choices import CannotBuild
from fx_passes._check.targets import is_own, literals_in
from fx_passes._sandbox.code.diagnostics import one_line
from tensorlike import SpecError
from tensorlike._internal import Site, author_of

Nature: TypeAlias = Literal[
    "rejected",  # the code states a precondition, and the call does not meet it
    "value",  # the elements of an input are out of range
    "minimum",  # a size is too small
    "shape",
    "dtype",
    "type",  # something else stands where a tensor must
    "none",
    "other",
    "environment",  # the call needs something that is not here, or exits
    "unbuildable",
]

# What torch's messages mean. The first that matches counts.
_NATURES: dict[Nature, str] = {
    "environment": r"\b(CUDA|GPU|NVIDIA|MPS|xpu)\b|allocate|bad_alloc|process group",
    "none": r"NoneType",
    "rejected": r"must be divisible|should be divisible",
    "minimum": r"more than 1 (value|spatial)|Kernel size can't|too small|Padding size should|non-empty"
    r"|k (out of|not in) range|maximum size for tensor|non-zero size|exceeds dimension size|greater than 0"
    r"|no larger than|negative dimension|numel\(\) == 0|of 0 elements",
    "value": r"out of bounds|out of range in|index -?\d+ out of range|Class values|constraint|support of"
    r"|within the support|positive.definite|singular|probability tensor|multinomial|between 0 and 1"
    r"|\b(nan|NaN|inf)\b|sorted|converge|non-negative",
    "dtype": r"dtype|scalar type|Expected .* type|Input type|not implemented for '|boolean|[Bb]ool tensor"
    r"|[Ff]loating.point|used as indices|be cast to|\b(Long|Float)(Tensor)?\b(?![\[{])|integer tensor",
    "shape": r"(?i)shape|size|dimension|\bdims?\b|rank|\bax[ie]s\b|broadcast|elements|indices for|unpack"
    r"|\d-?d\b|channels|einsum|length|matri[xc]|ambiguous|permut|scalar|expected .*\[|was expecting",
    "type": r"Tensor|return_types|'tuple' object|not tuple",
}
_NOT_HERE = (
    SystemExit,
    KeyboardInterrupt,
    MemoryError,
    RecursionError,
    ImportError,
    OSError,
    EOFError,
    SpecError,
)
_OF_PYTHON = (NameError, KeyError, ZeroDivisionError, AttributeError, TypeError)
_ABOUT_SHAPES = r"\.(shape|ndim|size\(|dim\(|dtype)"
_LONGEST = 300


class Failure(NamedTuple):
    """Why a call did not end well."""

    nature: Nature
    message: str
    site: Site = Site()
    kind: str = "operation"  # the code under which it would be reported
    numbers: tuple[int, ...] = ()  # those of the message, and of the check that failed
    remedy: str = ""

    @property
    def is_of_tensors(self) -> bool:
        return self.nature in ("shape", "dtype", "type")

    @property
    def is_of_names(self) -> bool:
        """Whether an attribute, an argument or a name is missing, which no size or element will mend."""
        if self.nature == "rejected":
            return re.fullmatch(r"[\w.]+ is (not )?None", self.condition) is not None
        return self.nature == "other" and self.message.startswith(
            ("TypeError", "AttributeError", "NameError")
        )

    @property
    def condition(self) -> str:
        """The test of the check that failed, or else the line."""
        test = statement_at(self.site.file, self.site.line)[1]
        return self.site.source if test is None else ast.unparse(test)


def mismatch(message: str, site: Site, kind: str) -> Failure:
    """The failure for the message of a guard or of an annotation."""
    message = re.sub(r"\n\s*guard at .*", "", message).replace("\n  ", "; ")
    found = Failure("shape", message, site, kind, numbers_in(message))
    if re.search(r"bad (values|rows)|values between", message):
        return found._replace(nature="value")
    if re.search(r"grad|detached|device", message.partition(": ")[2].partition(", got")[0]):
        return found._replace(nature="other")
    is_dtype = re.search(r"expected dtype [^\[]*, got", message)
    return found._replace(nature="dtype", kind="dtype") if is_dtype else found


def essence(message: str) -> str:
    """A message without the numbers that play no part in the mismatch, such as the rows of a product."""
    message = re.sub(r"\(\d+x(\d+) and (\d+)x\d+\)", r"(\1 and \2)", message)
    return re.sub(r"(dimension|dim|number|tensor) \d\b|, set by [^;]*", "", message)


def numbers_in(message: str) -> tuple[int, ...]:
    found = map(int, re.findall(r"(?<![\w.])\d+(?!\w|\.\d)", essence(message)))
    return tuple(dict.fromkeys(number for number in found if 1 < number < 10**7))


def failure_of(error: BaseException, entry: FrameType | None, home: str) -> Failure:
    """`entry` is the checked function's frame, if it was reached, and `home` its package's folder."""
    if isinstance(error, CannotBuild):
        return Failure("unbuildable", str(error), remedy=error.remedy)
    message = one_line(error)[:_LONGEST]
    trail = list(traceback.walk_tb(error.__traceback__))
    users = [index for index, (frame, _) in enumerate(trail) if author_of(frame.f_code.co_filename) == "user"]
    own = [trail[index] for index in users if is_own(trail[index][0].f_code.co_filename, home)]
    site = Site.of_frame(*own[-1]) if own else Site()
    if isinstance(error, _NOT_HERE):
        return Failure("environment", message, site)
    if not own:
        return Failure("rejected", message, numbers=numbers_in(message))
    frame, line = trail[users[-1]]
    inner = [author_of(each.f_code.co_filename) for each, _ in trail[users[-1] + 1 :]]
    # A check in a callee blames the line that called it.
    caller = Site.of_frame(*own[-2]) if frame is not entry and entry is not None and len(own) > 1 else None
    statement, condition = statement_at(frame.f_code.co_filename, line)
    is_raised = not inner and dis.opname[frame.f_code.co_code[_last_instruction(error)]] == "RAISE_VARARGS"
    if is_raised or (condition is not None and statement is not None and isinstance(statement, ast.Expr)):
        return _of_check(message, frame, line, site, caller)
    if inner[-1:] == ["tensorlike"] or type(error).__module__.startswith(
        ("jaxtyping", "beartype", "typeguard")
    ):
        return _of_guard(str(error), frame, line, site, caller)
    nature = _nature_of(error, site, in_constructor=entry is None)
    return Failure(
        nature, message, site, "dtype" if nature == "dtype" else "operation", numbers_in(str(error))
    )


def _last_instruction(error: BaseException) -> int:
    trail = error.__traceback__
    while trail is not None and trail.tb_next is not None:
        trail = trail.tb_next
    return 0 if trail is None else trail.tb_lasti


def _nature_of(error: BaseException, site: Site, in_constructor: bool) -> Nature:
    text, is_pythons = str(error), isinstance(error, _OF_PYTHON)
    if in_constructor and isinstance(error, (AssertionError, ValueError)):  # from one of torch's layers
        return "rejected"
    if (is_pythons and "0-d tensor" in text) or (
        text == "tuple index out of range" and ".shape[" in site.source
    ):
        return "shape"
    if is_pythons and "only implemented" in text:
        return "dtype"
    for nature, words in _NATURES.items():
        # Python's own errors name an attribute or an argument, whatever that is called.
        if (not is_pythons or nature in ("none", "type")) and re.search(words, text):
            return nature
    return "other"


def _of_guard(message: str, frame: FrameType, line: int, site: Site, caller: Site | None) -> Failure:
    function = function_of(frame.f_code, frame.f_globals)
    if function is None or function.guards is None or not function.guards.stands_at(line):
        return mismatch(
            message,
            site,
            "guard"
            if re.search(r"assert_|\.check\(|\.validate\(|broadcast", site.source + message)
            else "call",
        )
    found = mismatch(message, caller or site, "call")
    return found if caller is not None else found._replace(nature="rejected")


def _of_check(message: str, frame: FrameType, line: int, site: Site, caller: Site | None) -> Failure:
    """An `assert`, a `raise` or `tl.check` states a precondition, unless it is about a computed shape."""
    statement, condition = statement_at(frame.f_code.co_filename, line)
    text = "" if condition is None else ast.unparse(condition)
    message = message if ": " in message or not text else f"{message}: {text}"
    values = [
        value
        for name, value in frame.f_locals.items()
        if type(value) is int and re.search(rf"\b{name}\b", text)
    ]
    numbers = tuple(
        dict.fromkeys(
            each
            for each in [*numbers_in(message + " " + text), *values, *literals_in(frame.f_code)]
            if each > 1
        )
    )
    code = frame.f_code
    computed = code.co_varnames[code.co_argcount + code.co_kwonlyargcount :]
    whole = re.findall(r"\b(\w+)\.(?:shape|size\(\)|ndim|dim\(\))\)? ==", text)
    if not isinstance(statement, ast.Raise) and any(name in computed for name in whole):
        return Failure("shape", message, site, "guard", numbers)
    if caller is not None and re.search(_ABOUT_SHAPES, text):
        return Failure("rejected", message, caller, "call", numbers)
    return Failure("rejected", message, site, numbers=numbers)


@functools.lru_cache(maxsize=1024)
def statement_at(file: str, line: int) -> tuple[ast.stmt | None, ast.expr | None]:
    """The innermost statement at a line, and its condition if it is a check."""
    around = [*_statements_around(Site(file).syntax_tree(), line)]
    match around:
        case [*_, ast.Assert(test) as found] | [*_, ast.If(test), ast.Raise() as found]:
            return found, test
        case [*_, ast.Expr(ast.Call(callee, [test, *_])) as found] if re.fullmatch(
            r"((tl|tensorlike)\.)?check|torch\._(assert|check\w*)", ast.unparse(callee)
        ):
            return found, test
    return (around[-1] if around else None), None


def _statements_around(node: ast.AST, line: int) -> Iterator[ast.stmt]:
    """From the outermost inwards."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.stmt) and child.lineno <= line <= (child.end_lineno or 0):
            yield child
            yield from _statements_around(child, line)
        elif isinstance(child, (ast.ExceptHandler, ast.match_case)):
            yield from _statements_around(child, line)
