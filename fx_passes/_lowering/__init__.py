"""`lower_guards`: rewrites guards into plain torch operations, for a machine that lacks this library.

`lower` runs the steps. `checks` turns guards into code through an `Emitter`, and `targets` holds all that
depends on how the result is saved. It imports the folders up to `_passes`.
"""

from fx_passes._lowering.lower import lower_guards

__all__ = ["lower_guards"]
