"""The error of a traced distribution. Guard nodes hold its name, so that is a stored format."""

from tensorlike import GuardError


class ValidationError(GuardError, ValueError):
    """An invalid parameter or sample. It is a `ValueError`, as in `torch.distributions`."""


VALIDATION_ERROR = f"{__name__}:{ValidationError.__name__}"  # as an `Origin` has it
