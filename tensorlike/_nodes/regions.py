"""Gives generated code the `with` statements that a graph can only spell as calls."""

import re

_CALL: re.Pattern[str] = re.compile(r" {4}(\w+) = (\w+)\.(__enter__\(\)|__exit__\(None, None, None\))(;.*)?")
# An entry whose result goes only to `keep`. The dynamo of torch 2.9 would fail at the `as` of an autocast.
_ONLY_KEPT: re.Pattern[str] = re.compile(
    r"(?m)^ {4}(\w+) = (\w+\.__enter__\(\))\n {4}\w+ = \w+_keep\(\1\);  \1 = \w+ = None$"
)
_UNUSED = "_tl_unused"
_DEEPEST = 15  # Python allows 20 nested blocks


def with_statements(code: str) -> str:
    """Makes a `with` of each `__enter__` and its `__exit__`, if all of them nest. Lines keep their numbers.

    Only a `with` ends its region after an error, and only there does dynamo follow one.
    """
    if ".__enter__()" not in code:
        return code
    lines: list[str] = []
    managers: list[str] = []
    for line in _ONLY_KEPT.sub(rf"    {_UNUSED} = \2\n    pass", code).split("\n"):
        indent = " " * len(managers)
        if (call := _CALL.fullmatch(line)) is not None:
            result, manager, method, freeing = call.groups("")
            if method == "__enter__()" and len(managers) < _DEEPEST:
                managers.append(manager)
                line = f"    with {manager}:" if result == _UNUSED else f"    with {manager} as {result}:"
            elif method != "__enter__()" and managers and managers.pop() == manager:
                line = f"    {result} = None{freeing}"
            else:
                return code
        lines.append(indent + line)
    return code if managers else "\n".join(lines)
