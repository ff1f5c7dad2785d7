"""Gives generated code the `with` statements that a graph can only spell as calls."""

import re

_CALL: re.Pattern[str] = re.compile(r" {4}(\w+) = (\w+)\.(__enter__\(\)|__exit__\(None, None, None\))(;.*)?")
_DEEPEST = 15  # Python allows 20 nested blocks


def with_statements(code: str) -> str:
    """Makes a `with` of each `__enter__` and its `__exit__`, if all of them nest. Lines keep their numbers.

    Only a `with` ends its region after an error, and only there does dynamo follow one.
    """
    if ".__enter__()" not in code:
        return code
    lines: list[str] = []
    managers: list[str] = []
    for line in code.split("\n"):
        indent = " " * len(managers)
        if (call := _CALL.fullmatch(line)) is not None:
            result, manager, method, freeing = call.groups("")
            if method == "__enter__()" and len(managers) < _DEEPEST:
                managers.append(manager)
                line = f"    with {manager} as {result}:"
            elif method != "__enter__()" and managers and managers.pop() == manager:
                line = f"    {result} = None{freeing}"
            else:
                return code
        lines.append(indent + line)
    return code if managers else "\n".join(lines)
