"""Fuzzes the reader of schema files, in JSON and YAML, in our format and pandera's.

A text is refused with a short SpecError. Or else its schema reads back from both syntaxes, judges any batch
without another kind of error, and accepts its own example.
"""

import functools
import json
import math
import random
import re
from collections.abc import Callable

import torch
import yaml
from grammar import DTYPES, OPTIONS, alternative
from texts import Case, damaged, main, outcome

from tensorlike import GuardError, Schema, SpecError

KEYS = ["obs", "next", "next.obs", "a\\.b", "0", "", "on", "é", "batch size"]
PIECES = [
    *"[]{}:,\"'#&*!|>-?%\\ \t\n\r\0019",
    "&a ",
    "*a",
    "<<: ",
    "!!set ",
    "!!binary ",
    "!!int ",
    "!!float ",
    "---\n",
]
PIECES += [
    "!!timestamp ",
    "!!omap ",
    "!!python/none ",
    "null",
    "NaN",
    "1e999",
    "\ufeff",
    "\u0085",
    "\\ud800",
    "\ud800",
]
ODD_VALUES = [
    None,
    True,
    False,
    0,
    -1,
    2,
    1.5,
    10**30,
    10**400,
    math.inf,
    math.nan,
    "",
    " ",
    "x",
    "[",
    "[n]",
    "1",
    "_",
]
ODD_VALUES += [
    "float32",
    "cpu",
    "x" * 3000,
    [],
    [[]],
    [None],
    [1, [2]],
    ["n", 2],
    [-1],
    {},
    {"a": 1},
    {"keys": {}},
]
CHECKS = {
    "in_range": {"min_value": 0, "max_value": 3, "include_min": True, "include_max": False},
    "greater_than": {"min_value": 0},
    "less_than_or_equal_to": {"max_value": [1, 2]},
    "equal_to": {"value": 1},
    "not_equal_to": {"value": 2},
    "isin": {"allowed_values": [0, 1]},
    "notin": {"forbidden_values": [3]},
    "no_nan": {},
}
_TENSOR = torch.ones(2, 2)
BATCHES = [
    None,
    _TENSOR,
    {},
    [_TENSOR],
    dict.fromkeys(KEYS, _TENSOR),
    {key: {"obs": _TENSOR} for key in KEYS},
]


def some(options: dict[str, object], draw: random.Random) -> dict[str, object]:
    return {name: value for name, value in options.items() if draw.random() < 0.2}


def our_entry(draw: random.Random, depth: int) -> object:
    shared = {"coerce": True, "optional": True, "device": "cpu", "title": "t", "metadata": {"k": [1, "two"]}}
    if depth == 2 or (depth and draw.random() < 0.7):
        shape = " ".join(alternative(draw))
        spec = " ".join([f"{draw.choice(DTYPES)}[{shape}]", *draw.sample(OPTIONS, draw.choice([0, 0, 1]))])
        return spec if draw.random() < 0.7 else {"spec": spec, **some({**shared, "space": "Box"}, draw)}
    keys = {key: our_entry(draw, depth + 1) for key in draw.sample(KEYS, draw.randint(0, 3))}
    own = {
        "strict": True,
        "batch_size": draw.choice(["a", "2 _", ""]),
        "space": draw.choice(["Dict", "Tuple"]),
    }
    return {**some({**shared, **own}, draw), "keys": keys}


def pandera_entry(draw: random.Random) -> object:
    names = draw.sample(list(CHECKS), draw.randint(0, 2))
    return {
        "dtype": draw.choice(["float32", "torch.int64", None]),
        "shape": draw.choice([None, [None], [None, 2]]),
        "checks": [{**CHECKS[name], "options": {"check_name": name}} for name in names],
        **some({"nullable": True, "required": False, "coerce": True, "title": "t"}, draw),
    }


def document(draw: random.Random) -> object:
    if draw.random() < 0.6:
        return {"format": "tensorlike-schema", "version": 1, **our_entry(draw, 0)}
    keys = {key: pandera_entry(draw) for key in draw.sample(KEYS, draw.randint(0, 3))}
    options = some({"batch_size": [None], "strict": True, "dtype": "float32", "version": "0.37"}, draw)
    return {"schema_type": "tensordict", "keys": keys, **options}


def with_an_odd_part(value: object, draw: random.Random) -> object:
    """A copy in which one part is replaced, or one key is renamed."""
    if isinstance(value, list) and value and draw.random() < 0.7:
        chosen = draw.randrange(len(value))
        return [with_an_odd_part(part, draw) if n == chosen else part for n, part in enumerate(value)]
    if isinstance(value, dict) and value and draw.random() < 0.9:
        key = "keys" if "keys" in value and draw.random() < 0.5 else draw.choice(list(value))
        if draw.random() < 0.1:
            other = draw.choice(["spec", "keys", "checks", "self", "x" * 3000, "." * 40])
            return {other if name == key else name: part for name, part in value.items()}
        return {**value, key: with_an_odd_part(value[key], draw)}
    return draw.choice(ODD_VALUES)


def examine(read: Callable[[str], Schema], text: str) -> None:
    schema = outcome(read, text)
    if schema is SpecError:
        return
    hash(schema), repr(schema)
    for write, reread in ((schema.to_json, Schema.from_json), (schema.to_yaml, Schema.from_yaml)):
        written = outcome(write)
        assert written is not SpecError or "metadata" in text, "it cannot be written"
        assert written is SpecError or reread(written) == schema, "it does not read back"
    for batch in BATCHES:
        failures = outcome(schema.failures, batch)
        if failures is not SpecError:
            assert (outcome(schema.validate, batch) is GuardError) == bool(failures), "the verdicts differ"
    if not re.search(r"\d\d\d|\*\*", repr(schema)):  # whose example may be huge
        example = outcome(schema.example)
        assert example is SpecError or not schema.failures(example), "it rejects its example"


def case(draw: random.Random) -> Case:
    data, harm = document(draw), draw.random()
    data = with_an_odd_part(data, draw) if harm < 0.5 else data
    if draw.random() < 0.5:
        text, read = json.dumps(data), Schema.from_json
    else:
        text, read = yaml.safe_dump(data, default_flow_style=draw.choice([None, False])), Schema.from_yaml
    return Case(damaged(text, PIECES, draw) if harm > 0.7 else text, functools.partial(examine, read))


if __name__ == "__main__":
    main(case, __doc__)
