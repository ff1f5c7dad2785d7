"""Asks for the libraries of the `onnx` extra."""

import importlib.util


def require_onnx(*libraries: str) -> None:
    if missing := [name for name in libraries if importlib.util.find_spec(name) is None]:
        raise ImportError(f"ONNX needs more libraries: pip install {' '.join(missing)}")
