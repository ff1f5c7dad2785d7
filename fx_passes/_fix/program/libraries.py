"""What is known of the code outside the program. Whatever is not named here is not vouched for."""

import builtins
import functools
import re
import sys
from types import ModuleType

import torch
from torch import nn

from fx_passes._fix.names import is_torch_operation

NAMING_METHODS: frozenset[str] = frozenset(
    {"add_module", "register_buffer", "register_module", "register_parameter", "__setattr__"}
)
MUTATORS: frozenset[str] = NAMING_METHODS | {
    *("add", "append", "appendleft", "clear", "discard", "extend", "insert", "pop", "popitem", "popleft"),
    *("remove", "reverse", "setdefault", "sort", "update", "__setitem__"),
    *("eval", "load_state_dict", "train", "zero_grad"),
}
# The methods that give their receiver back, or a part of it.
GIVE_BACK: frozenset[str] = frozenset({*dir(dict), *dir(list), *dir(nn.Module), "items"}) - {"forward"}
HARMLESS_METHODS: frozenset[str] = frozenset({*GIVE_BACK, *dir(str), *dir(set), *dir(torch.Tensor)})
# The libraries whose objects have a shape or a length, and are no tensors.
OTHER_DATA, _GENERATOR = "data()", "generator()"
_OTHER_DATA = ("tensordict", "pandas", "scipy", "gym", "types", "PIL", "xarray")
UNKNOWN = "unknown()"
PARAMETER = "torch.nn.Parameter()"

_PURE: re.Pattern[str] = re.compile(
    r"(abc|cmath|collections|contextlib\.nullcontext|copy|dataclasses|einops|enum|functools|itertools|jaxtyping"
    r"|beartype|typeguard|logging|math|numbers|operator|re|string|tensorlike|typing|typing_extensions"
    r"|warnings)\b.*|numpy\.(?!random|load).*"
    r"|builtins\.(?!(eval|exec|globals|input|locals|open|vars)$).*"
    r"|torch\.(Size|Tensor|[A-Z][a-z]+Tensor|_assert|_check|as_tensor|asarray|broadcast_shapes|device|finfo"
    r"|from_numpy|iinfo|is_tensor|norm|tensor|unique|(fft|linalg|special|distributions|ops\.aten)\..*"
    r"|fx\.wrap|compiler\.(disable|is_\w+)|jit\.(annotate|export|ignore|is_scripting|is_tracing|unused)"
    r"|nn\.(Parameter|Buffer|parameter\.\w+|modules\.utils\.\w+|utils\.(rnn|param\w+\.\w+_norm|\w+_norm).*))"
)
_PASSES_ON: re.Pattern[str] = re.compile(
    r"builtins\.(classmethod|dict|enumerate|filter|iter|list|map|next|property|reversed|set|sorted|staticmethod"
    r"|sum|tuple|zip)|(collections|copy|dataclasses|functools|itertools|typing)\..*|torch\.nn\.utils\..*"
)
CONTAINERS: re.Pattern[str] = re.compile(
    r"builtins\.(dict|list|set)|collections\.(OrderedDict|defaultdict|deque)|torch\.nn\.Module(List|Dict)?"
)
# What finds code by its name, or in a file.
LOADERS: re.Pattern[str] = re.compile(
    r"builtins\.(__import__|eval|globals|locals)|(importlib|hydra|pydoc|pkgutil|pickle|dill|cloudpickle)\..*"
    r"|torch\.(load|hub\.load)|sys\.modules.*"
)
# The stock tracer goes through the code of these when they are inherited, and gets it right.
_PLAIN_LAYERS: re.Pattern[str] = re.compile(
    r"torch\.nn\.(Module(List|Dict)?|Sequential|Linear|Conv(Transpose)?\dd|(Layer|Group|RMS)Norm|Embedding"
    r"|Identity|Flatten|\w*Pool\dd|ReLU|GELU|SiLU|Tanh|Sigmoid|Softmax)"
)
_MODES: re.Pattern[str] = re.compile(
    r"torch\.((is|get|set)_(grad|autocast|inference|default)\w*|manual_seed|seed|initial_seed)"
)


def _normalized(name: str) -> str | None:
    """One name for each of torch's layers; None for a constant, such as a dtype."""
    found = in_torch(name)
    short = found.__name__ if isinstance(found, type) else ""
    if short and getattr(nn, short, None) is found:
        return f"torch.nn.{short}"
    return None if isinstance(found, (torch.dtype, int, float, str)) else name


@functools.cache
def in_torch(name: str) -> object:
    """What a dotted name means in torch; None if nothing. This imports nothing."""
    first, *rest = name.split(".")
    found: object = torch if first == "torch" else None
    for part in rest:
        found = vars(found).get(part) if isinstance(found, ModuleType) else getattr(found, part, None)
    return found


def is_layer(name: str) -> bool:
    """Whether this is one of torch's module classes, which the stock tracer keeps whole."""
    found = in_torch(name)
    return name.startswith("torch.nn.") and isinstance(found, type) and issubclass(found, nn.Module)


@functools.cache
def attribute_of(name: str, attribute: str) -> str | None:
    """A name stops growing where nothing more is known of it, and then stands for all that is under it."""
    maker, called, _ = name.partition("()")
    if called and (name == PARAMETER or is_layer(maker)):
        return {"forward": f"{maker}().forward", "weight": PARAMETER, "bias": PARAMETER}.get(attribute)
    if called:
        return None if attribute in HARMLESS_METHODS and name != _GENERATOR else name
    is_namespace = "." not in name or name in ("numba.cuda", "torch.ops.aten")
    is_namespace |= isinstance(in_torch(name), (ModuleType, type))
    return _normalized(f"{name}.{attribute}") if is_namespace else name


def has_attribute(base: str, attribute: str) -> bool:
    """Whether a class that inherits from `base` may get `attribute` from it."""
    known = in_torch(base) or getattr(builtins, base.removeprefix("builtins."), None)
    return hasattr(known, attribute) if known else _PURE.fullmatch(base) is None


def may_be_module(base: str) -> bool:
    """Python's classes and optimizers are none, nor are other libraries' containers and spaces."""
    is_data = base.startswith(_OTHER_DATA) and ".nn" not in base and "Module" not in base
    is_pythons = base.partition(".")[0] in sys.stdlib_module_names or base.startswith("torch.optim.")
    return has_attribute(base, "forward") and not (is_data or is_pythons)


@functools.cache
def is_vouched_for(name: str) -> bool:
    """Whether a call of this does under the stock tracer what it does eagerly, or else raises."""
    maker, called, member = name.partition("()")
    if is_layer(maker):
        return member != ".forward" or _PLAIN_LAYERS.fullmatch(maker) is not None
    if called:
        return False
    owner, _, method = name.rpartition(".")
    if is_layer(owner):
        return method not in ("forward", "__call__") or _PLAIN_LAYERS.fullmatch(owner) is not None
    return not _MODES.fullmatch(name) and (is_torch_operation(name) or _PURE.fullmatch(name) is not None)


@functools.cache
def passes_on(name: str) -> bool:
    """Whether the result of a call may be, or hold, what it was given."""
    return _PASSES_ON.fullmatch(name) is not None or not is_vouched_for(name) or is_layer(name)


@functools.cache
def made_by(name: str) -> frozenset[str]:
    """What stands for the result of a call. Few names, so that few values have to be followed."""
    if is_layer(name) or name == "torch.nn.Parameter":
        return frozenset({f"{name}()"})
    if name.startswith(("random", "numpy.random", "torch.Generator")):
        return frozenset({_GENERATOR})
    unvouched = OTHER_DATA if name.startswith(_OTHER_DATA) else UNKNOWN
    return frozenset(() if is_vouched_for(name) else [unvouched])


def is_guard(name: str) -> bool:
    return name.startswith("tensorlike.")


def offering(modules: list[str], name: str) -> list[str]:
    """Of the libraries that were imported with a star, those from which `name` may have come."""
    surely = [module for module in modules if in_torch(f"{module}.{name}") is not None]
    return surely or [module for module in modules if in_torch(module) is None]
