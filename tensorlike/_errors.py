"""The two exceptions of the library."""


class GuardError(AssertionError):
    """A value does not meet a guard. It is raised explicitly, so `python -O` does not disable it."""


class SpecError(ValueError):
    """The library was misused, for instance with a malformed shape."""


# Tracebacks and pickles name the classes as users import them.
GuardError.__module__ = SpecError.__module__ = "tensorlike"
