"""The outline of an example: its shapes and dtypes without its data. `export` makes inputs from it."""

from torch import Tensor

from fx_passes._sandbox.state.structures import LITERALS
from tensorlike import Spec, SpecError

EXAMPLE = "example"  # the key in a traced module's `meta`


def outline_of(arguments: dict[str, object]) -> object:
    """Each tensor becomes a Spec. None if there are other classes, whose code a saved module would need."""

    def outline(value: object) -> object:
        if isinstance(value, Tensor) and not value.is_nested:
            return Spec(tuple(value.shape), dtype=value.dtype, device=value.device)
        if type(value) is dict and all(type(key) in LITERALS for key in value):
            return {key: outline(part) for key, part in value.items()}
        if type(value) is list or type(value) is tuple:
            return type(value)(map(outline, value))
        if type(value) in LITERALS:
            return value
        raise LookupError

    try:
        return outline(arguments)
    except (LookupError, RecursionError, SpecError):
        return None
