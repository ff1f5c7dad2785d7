"""The methods that NumPy, JAX and MLX spell alike."""

import importlib.util
from typing import Any, Protocol, TypeVar

from tensorlike.adapters._base import TensorAdapter
from tensorlike.adapters._convert import name_of


class _NumpyStyleArray(Protocol):
    @property
    def shape(self) -> Any: ...  # pyre misreads NumPy's types for this and the next
    @property
    def dtype(self) -> Any: ...
    def tolist(self) -> Any: ...
    def item(self) -> object: ...


Array = TypeVar("Array", bound=_NumpyStyleArray)


class _NumpyStyleAdapter(TensorAdapter[Array]):
    """The base of the adapters for optional libraries. Unless it says otherwise, arrays stay on the CPU."""

    _title: str = ""  # the library's name in messages; in lower case, its package

    def __init__(self) -> None:
        package = self._title.lower()
        if importlib.util.find_spec(package) is None:
            raise ModuleNotFoundError(f"this adapter needs {package}, which is not installed", name=package)

    def shape(self, tensor: Array) -> list[int]:
        return [*tensor.shape]

    def to_list(self, tensor: Array) -> list[Any]:
        values: list[object] = tensor.tolist()
        return values

    def to_scalar(self, tensor: Array) -> Any:
        return tensor.item()

    def get_device(self, tensor: Array) -> str:
        return "cpu"

    def to_device(self, tensor: Array, device: str) -> Array:
        # None is what the adapters of the outlines library call their device.
        if device is not None and str(device) not in ("cpu", "cpu:0"):
            raise ValueError(f"{self._title} arrays cannot move to {device}: their device is always cpu")
        return tensor

    def dtype_name(self, tensor: Array) -> str:
        return name_of(tensor.dtype)
