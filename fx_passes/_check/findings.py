"""What a check reports. These records pass from the worker process to the command."""

from typing import Literal, NamedTuple, TypeAlias

from tensorlike._internal import Site

Effect: TypeAlias = Literal["error", "warning"]

# The stable code of each kind of finding, and what it means.
CODES: dict[str, str] = {
    "operation": "An operation fails on the shapes that it gets.",
    "dtype": "An operation, a result or a call has the wrong dtype.",
    "result": "A result does not match its annotation.",
    "call": "A call passes an argument that the callee does not take.",
    "guard": "A guard or an assert on a computed tensor fails.",
    "equal-sizes": "The code works only when two sizes are equal.",
    "size-one": "The code fails when a size is 1.",
    "broadcast": "Two tensors broadcast into a square, as [B] does against [B, 1].",
    "reshape": "A view or a reshape stands where a transpose belongs.",
    "option": "The code fails for one value of an Optional, a flag or a Literal.",
    "precondition": "The code needs something of its sizes that nothing states.",
    "annotation": "A Spec is malformed.",
    "comment": "A `# tensorlike:` comment is malformed.",
}
GIVE_EXAMPLE = "Name a function that returns its arguments: `# tensorlike: example[make_arguments]`."
GIVE_FACTORY = "Name a function that builds it, on the class: `# tensorlike: factory[make_instance]`."


class Unit(NamedTuple):
    """A function or method to check. A file with a problem of its own is one too."""

    name: str
    site: Site


class Finding(NamedTuple):
    """A fault at a line, with the call that shows it."""

    effect: Effect
    kind: str  # one of CODES
    site: Site
    problem: str
    remedy: str
    unit: str = ""  # the function that was called, which may be a caller of the one at `site`
    sizes: tuple[tuple[str, int], ...] = ()
    options: tuple[tuple[str, str], ...] = ()

    @property
    def call(self) -> str:
        """Such as `losses.huber with b=3, n=5, reduce='max'`."""
        chosen = ", ".join(f"{name}={value}" for name, value in [*self.sizes, *self.options])
        return self.unit + (chosen and f" with {chosen}")


class Skip(NamedTuple):
    """Why a unit could not be checked."""

    reason: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.reason}. {self.remedy}"


class Outcome(NamedTuple):
    """The result of checking one unit."""

    findings: tuple[Finding, ...] = ()
    skipped: Skip | None = None

    @property
    def errors(self) -> tuple[Finding, ...]:
        return tuple(finding for finding in self.findings if finding.effect == "error")
