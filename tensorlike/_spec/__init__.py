"""What a `Spec` says: the shape grammar, dtype names, bounds and rules about values.

It imports `_base` and `adapters`. Pickles name `Spec` here.
"""

from tensorlike._spec.spec import Spec

__all__ = ["Spec"]
