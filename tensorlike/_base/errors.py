"""The two exceptions of the library."""

from tensorlike._base.stored import stored_in


@stored_in("tensorlike")
class GuardError(AssertionError):
    """A value does not meet a guard. It is raised explicitly, so `python -O` does not disable it."""


@stored_in("tensorlike")
class SpecError(ValueError):
    """The library was misused, for instance with a malformed shape."""
