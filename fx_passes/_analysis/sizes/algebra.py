"""sympy, which torch depends on. It ships no types, so the checkers see it as `Any`."""

import importlib
from typing import Any

sympy: Any = importlib.import_module("sympy")
