"""The functions that guard nodes call. Given a traced value, each records itself instead.

It imports the folders up to `_match`. Saved graphs name the functions that it exports.
"""

from tensorlike._nodes.targets import bound, has_type, match, match_options, mutable, no_alias, require

__all__ = ["bound", "has_type", "match", "match_options", "mutable", "no_alias", "require"]
