"""pandera's exceptions. Those about data are `GuardError`s, and those about a schema are `SpecError`."""

import enum
from collections import Counter
from collections.abc import Sequence
from typing import Any

from tensorlike._base.errors import GuardError, SpecError

__all__ = [
    "SchemaDefinitionError",
    "SchemaError",
    "SchemaErrorReason",
    "SchemaErrors",
    "SchemaInitError",
    "SchemaWarning",
]

SchemaInitError = SpecError
SchemaDefinitionError = SpecError


class SchemaWarning(UserWarning):
    """A check with `raise_warning=True` failed."""


class SchemaErrorReason(enum.Enum):
    """Why validation failed. As in pandera, a wrong shape or batch size is `WRONG_DATATYPE` too.

    >>> import tensorlike.tensordict as pa
    >>> pa.errors.SchemaErrorReason("wrong_dtype").name
    'WRONG_DATATYPE'
    """

    CHECK_ERROR = "check_error"
    COLUMN_NOT_IN_DATAFRAME = "column_not_in_dataframe"
    COLUMN_NOT_IN_SCHEMA = "column_not_in_schema"
    DATATYPE_COERCION = "dtype_coercion_error"
    WRONG_DATATYPE = "wrong_dtype"


class _Failed(GuardError):
    schema: Any = None
    data: Any = None

    def __reduce__(self) -> tuple[object, ...]:
        """Leaves out the batch and the schema, whose checks may not pickle, so that it can leave a worker."""
        state = {name: value for name, value in vars(self).items() if name not in ("schema", "data")}
        return _restored, (type(self), self.args), state


def _restored(cls: type[_Failed], args: tuple[object, ...]) -> _Failed:
    return cls.__new__(cls, *args)


class SchemaError(_Failed):
    """One failure. `failure_cases` holds the count and the first indices and values of bad elements."""

    def __init__(
        self,
        schema: object,
        data: object,
        message: str,
        *,
        failure_cases: dict[str, Any] | None = None,
        reason_code: SchemaErrorReason = SchemaErrorReason.CHECK_ERROR,
        column_name: str | tuple[str, ...] | None = None,
    ) -> None:
        super().__init__(message)
        self.schema = schema
        self.data = data
        self.failure_cases = failure_cases
        self.reason_code = reason_code
        self.column_name = column_name


class SchemaErrors(_Failed):
    """Every failure of a lazy validation."""

    def __init__(self, schema: object, schema_errors: Sequence[SchemaError], data: object) -> None:
        super().__init__("\n".join(str(error) for error in schema_errors))
        self.schema = schema
        self.data = data
        self.schema_errors: list[SchemaError] = list(schema_errors)
        self.error_counts: dict[str, int] = dict(Counter(e.reason_code.name for e in schema_errors))
        self.failure_cases: list[dict[str, Any]] = [e.failure_cases for e in schema_errors if e.failure_cases]
        self.message: dict[str, dict[str, list[dict[str, Any]]]] = {}
        name = getattr(schema, "name", None)
        for error in schema_errors:
            reason = error.reason_code.name
            is_about_data = reason in ("CHECK_ERROR", "DATATYPE_COERCION")
            group = self.message.setdefault("DATA" if is_about_data else "SCHEMA", {})
            entry = {"schema": name, "column": error.column_name, "error": str(error)}
            group.setdefault(reason, []).append(entry)
