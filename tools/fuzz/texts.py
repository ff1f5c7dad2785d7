"""What the fuzzers of text share: damaging a text, shrinking one that shows a fault, and the command line."""

import argparse
import random
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from tensorlike import GuardError, SpecError

LONGEST_REFUSAL = 1000
_T = TypeVar("_T")


class Case(NamedTuple):
    text: str
    examine: Callable[[str], None]  # raises if the text shows a fault


def damaged(text: str, pieces: Sequence[str], draw: random.Random) -> str:
    """`text` after a few edits, each of which puts a piece, a repeat or nothing in the place of a stretch."""
    for _ in range(draw.randint(1, 3)):
        start = draw.randint(0, len(text))
        end = start + draw.choice([0, 0, 1, 1, 2, 6])
        repeats = draw.choice([1, 1, 1, 1, 2, 40, 300])
        text = text[:start] + draw.choice([*pieces, "", text[start:end] * 2]) * repeats + text[end:]
    return text


def outcome(function: Callable[..., _T], *args: object) -> "_T | type[GuardError] | type[SpecError]":
    """The result of a call, or the class of its refusal. Another error is a fault, as is a long message."""
    try:
        return function(*args)
    except SpecError as refusal:
        assert len(str(refusal)) <= LONGEST_REFUSAL, "the refusal is too long to read"
        return SpecError
    except GuardError:
        return GuardError


def _fault(case: Case) -> Exception | None:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            case.examine(case.text)
        except Exception as error:  # noqa: BLE001 - whatever escapes is the finding
            return error
    return Exception(f"a warning: {caught[0].message}") if caught else None


def _shrunk(case: Case, fault: Exception) -> Case:
    """Cuts out ever shorter stretches, for as long as the same kind of fault stays."""
    length = len(case.text) // 2
    while length:
        start = 0
        while start < len(case.text):
            shorter = case._replace(text=case.text[:start] + case.text[start + length :])
            found = _fault(shorter)
            if type(found) is type(fault) and str(found)[:15] == str(fault)[:15]:
                case = shorter
            else:
                start += length
        length //= 2
    return case


def faults(make: Callable[[random.Random], Case], count: int, seed: int) -> Iterator[str]:
    """A report of each kind of fault among `count` cases. A case depends only on `seed` and its number."""
    kinds = set()
    for number in range(count):
        case = make(random.Random(f"{seed} {number}"))
        fault = _fault(case)
        if fault is not None and (kind := (type(fault), str(fault)[:15])) not in kinds:
            kinds.add(kind)
            small = _shrunk(case, fault)
            yield f"case {number}: {small.text!r:.400}\n  {_fault(small)!r:.400}"


def main(make: Callable[[random.Random], Case], description: str | None) -> None:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("count", type=int, nargs="?", default=20_000, help="how many cases to try")
    parser.add_argument("seed", type=int, nargs="?", default=0)
    options = parser.parse_args()
    found = 0
    for report in faults(make, options.count, options.seed):
        found += 1
        print(report, flush=True)
    print(f"{options.count:,} cases from seed {options.seed}: {found} kinds of fault")
    sys.exit(1 if found else 0)
