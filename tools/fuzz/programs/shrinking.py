"""Cuts a program down, for as long as it shows the same fault."""

import dataclasses
import itertools
from collections.abc import Iterator

from tools.fuzz.programs.generating import failing_line
from tools.fuzz.programs.judging import Fault, TooSlow, Trial, limited, with_sources
from tools.fuzz.programs.program import Program


def shrunk(program: Program, fault: Fault) -> tuple[Program, Fault]:
    """A program from which nothing more can be taken, and its fault."""
    tried: set[Program] = set()
    while True:
        for smaller in _smaller(program):
            if smaller not in tried and (found := _fault_like(fault, smaller)):
                program, fault = smaller, found
                break
            tried.add(smaller)
        else:
            return program, fault


def _fault_like(fault: Fault, program: Program) -> Fault | None:
    try:
        program.model()
    except SyntaxError:
        return None
    try:
        with limited(0.5):  # a loop may have lost its end
            if failing_line(program) is not None:
                return None
    except TooSlow:
        return None
    found = Trial(program).run(with_sources(fault.stage)).faults
    return next((each for each in found if _kind(each) == _kind(fault)), None)


def _kind(fault: Fault) -> tuple[str, str, str]:
    return fault.stage, fault.kind, "" if fault.kind == "wrong" else fault.detail[:25]


def _smaller(program: Program) -> Iterator[Program]:
    replace, calls, examples = dataclasses.replace, program.calls, program.examples
    for call in calls[1:] if len(calls) > 2 else ():
        yield replace(program, calls=(calls[0], call))
    for index in reversed(range(1, len(calls))):
        yield replace(program, calls=calls[:index] + calls[index + 1 :])
    for index in range(1, len(examples)):
        yield replace(program, examples=examples[:index] + examples[index + 1 :])
    yield from (replace(program, forward=body) for body in _shorter(program.forward))
    yield from (replace(program, helper=body) for body in _shorter(program.helper))
    for index, call in enumerate(calls):
        if call.change:
            yield replace(program, calls=(*calls[:index], call._replace(change=""), *calls[index + 1 :]))
    if program.paths != "examples":
        yield replace(program, paths="examples")


def _shorter(body: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    """The body without a statement, with `pass` for it, or with a block in the place of its statement."""
    for index, line in enumerate(body):
        indent = line.removesuffix(line.lstrip())
        block = tuple(itertools.takewhile(lambda each: each.startswith(indent + " "), body[index + 1 :]))  # noqa: B023
        before, after = body[:index], body[index + 1 + len(block) :]
        yield before + after
        if block:
            yield before + tuple(each[4:] for each in block) + after
        if line.strip() != "pass":
            yield (*before, indent + "pass", *after)
