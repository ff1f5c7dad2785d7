"""Makes a program from a seed."""

import dataclasses
import random
import re
import traceback
from collections.abc import Collection

from tools.fuzz.programs import forms
from tools.fuzz.programs.forms import lines
from tools.fuzz.programs.observing import called, inputs_of
from tools.fuzz.programs.program import RETURN, Call, Program

_LIKELY = {
    "loops": 0.5,
    "branches": 0.55,
    "guards": 0.55,
    "calls": 0.15,
    "regions": 0.12,
    "options": 0.2,
    "pairs": 0.2,
}
_DEEPEST = 3
_LENGTHS = [2, 2, 3, 3, 3, 3, 4, 4, 5, 7]  # short programs are quick, and find most faults


class _Writer:
    """Writes statements from the forms of some topics."""

    def __init__(self, draw: random.Random, topics: list[str]) -> None:
        self._draw, self._topics = draw, topics
        self._chosen = [forms.BASICS, *(forms.TOPICS[name] for name in topics)]
        self._left = 0

    def body(self, length: int) -> tuple[str, ...]:
        self._left, written = length, []
        if "guards" in self._topics and self._draw.random() < 0.6:
            written += self._draw.choice(lines(forms.INPUT_GUARDS)).split("; ")
        while self._left > 0:
            written += self._statement(0, {})
        return tuple(written)

    def _statement(self, depth: int, loop: dict[str, str]) -> list[str]:
        """`loop` has the names that the innermost loop gives, and is empty outside loops."""
        self._left -= 1
        kinds = {"loops": self._loop, "branches": self._branch, "regions": self._region}
        chance = 0.35 * (1 - depth / _DEEPEST) ** 2 * (self._left > 0)
        for topic, write in kinds.items():
            if topic in self._topics and self._draw.random() < chance:
                return write(depth, loop)
        if loop and self._draw.random() < 0.2:
            jump = self._draw.choice(["break", "break", "continue", "continue", RETURN])
            return [f"if {self._test(loop)}:", f"    {jump}"]
        field = "in_loops" if loop and self._draw.random() < 0.4 else "statements"
        return self._filled(self._form(field, loop), loop).split("; ")

    def _block(self, depth: int, loop: dict[str, str]) -> list[str]:
        count = max(1, min(self._left, self._draw.choice([1, 1, 2, 3])))
        return ["    " + line for _ in range(count) for line in self._statement(depth + 1, loop)]

    def _branch(self, depth: int, loop: dict[str, str]) -> list[str]:
        written = [f"if {self._test(loop)}:", *self._block(depth, loop)]
        if self._draw.random() < 0.2:
            written.append("    " + self._draw.choice([RETURN, RETURN, RETURN, "raise ValueError('no')"]))
        if self._draw.random() < 0.15:
            written += [f"elif {self._test(loop)}:", *self._block(depth, loop)]
        return written + (["else:", *self._block(depth, loop)] if self._draw.random() < 0.5 else [])

    def _loop(self, depth: int, outer: dict[str, str]) -> list[str]:
        names = {"i": f"i{depth}", "row": f"row{depth}"}
        head = self._form("loops", names)
        loop = {key: name for key, name in names.items() if f"{{{key}}}" in head}
        head = self._filled(head.replace("{test}", f"({self._test(outer)})"), loop)
        written = head.split("; ") + self._block(depth, loop)
        return written + (["else:", *self._block(depth, outer)] if self._draw.random() < 0.12 else [])

    def _region(self, depth: int, loop: dict[str, str]) -> list[str]:
        return [self._draw.choice(lines(forms.REGIONS)), *self._block(depth, loop)]

    def _test(self, loop: dict[str, str]) -> str:
        kind = self._draw.random()
        if kind < 0.15:
            return self._filled(self._draw.choice(lines(forms.COMPOUND_TESTS)), loop)
        if kind < 0.45 and loop:
            return self._filled(self._draw.choice(_fitting(forms.TESTS_IN_LOOPS, loop)), loop)
        return self._filled(self._form("tests", loop), loop)

    def _form(self, field: str, loop: dict[str, str]) -> str:
        choices = [found for topic in self._chosen if (found := _fitting(getattr(topic, field), loop))]
        return self._draw.choice(self._draw.choice(choices))

    def _filled(self, form: str, loop: dict[str, str]) -> str:
        choice = self._draw.choice
        names = {key: choice("aabc") for key in "abc"} | {key: choice("nnm") for key in "nm"}
        form = re.sub("{test}", lambda _: self._test(loop), form)
        return form.format(t=choice("abcsssx" if "shapes" in self._topics else "abcx"), **names, **loop)


def _fitting(text: str, loop: dict[str, str]) -> list[str]:
    return [form for form in lines(text) if set(re.findall("{(i|row)}", form)) <= loop.keys()]


def _call(draw: random.Random, program: Program, sizes: list[int], oddness: float) -> Call:
    inputs = draw.choice(lines(forms.ODD_INPUTS)) if draw.random() < oddness else forms.USUAL_INPUTS
    options = [text for name, text in forms.OPTIONS.items() if program.uses(name) and draw.random() < 0.5]
    arguments = ", ".join([inputs, *options]).format(time=draw.choice(sizes), batch=draw.choice(sizes))
    return Call(arguments, draw.randrange(1000), with_gradients=draw.random() < 0.4)


def _calls(draw: random.Random, program: Program) -> tuple[Call, ...]:
    """The first example, then the examples and their like with other values, among other calls."""
    changes = lines(*(text for name, text in forms.CHANGES.items() if program.uses(name)))
    calls = [draw.choice(program.examples)._replace(seed=draw.randrange(1000)) for _ in range(2)]
    calls += [_call(draw, program, [0, 1, 1, 2, 2, 3, 3, 4, 5], oddness=0.25) for _ in range(5)]
    draw.shuffle(calls)
    for index in range(2, len(calls)):
        if changes and draw.random() < 0.25:
            calls[index] = calls[index]._replace(change=draw.choice(changes))
    return (program.examples[0], *calls)


def failing_line(program: Program) -> str | None:
    """The line at which eager fails on an example, as it stands in the program."""
    for example in program.examples:
        try:
            called(program.model(), example, records_gradients=True)
            if example is not program.examples[0]:  # the trace gives it the draws of the first
                model, inputs = program.model(), inputs_of(example)
                inputs_of(program.examples[0])
                model(*inputs.args, **inputs.kwargs)
        except Exception as error:  # noqa: BLE001 - a random program can fail in any way
            frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
            numbers = [frame.f_lineno for frame in frames if frame.f_code.co_filename == program.file]
            return program.source.splitlines()[numbers[-1] - 1][8:] if numbers else ""
    return None


def _mended(program: Program) -> Program | None:
    """The program without the statements that fail on its examples, unless one of them heads a block."""
    while (line := failing_line(program)) is not None:
        if line.endswith(":") or line not in program.forward + program.helper:
            return None
        blank = line.removesuffix(line.lstrip()) + "pass"
        forward, helper = (
            tuple(blank if each == line else each for each in body)
            for body in (program.forward, program.helper)
        )
        program = dataclasses.replace(program, forward=forward, helper=helper)
    return program


def generated(seed: int, length: int | None = None, with_topics: Collection[str] = ()) -> Program:
    """A program that runs on its examples, of about `length` statements. No tracer has a say in it."""
    draw = random.Random(seed)
    topics = [name for name in forms.TOPICS if draw.random() < _LIKELY.get(name, 0.3) or name in with_topics]
    inner_topics = [name for name in topics if name not in ("calls", "options")]
    length = length or draw.choice(_LENGTHS)
    while True:
        program = Program(
            forward=_Writer(draw, topics).body(length),
            helper=_Writer(draw, inner_topics).body(draw.randint(1, 1 + length // 3)),
            examples=(),
            calls=(),
            paths=draw.choice(["examples"] * 18 + ["all"] * 6 + ["flat"]),
            training=draw.random() < 0.5,
        )
        program = program if program.uses("helper") else dataclasses.replace(program, helper=())
        count = 1 if program.paths == "flat" else draw.choice([1] * 6 + [2, 2, 3])
        examples = [_call(draw, program, [2, 2, 3, 3, 4, 4, 1], oddness=0.03)]
        examples += [_call(draw, program, [1, 2, 3, 4, 5], oddness=0.1) for _ in range(count - 1)]
        if mended := _mended(dataclasses.replace(program, examples=tuple(examples))):
            return dataclasses.replace(mended, calls=_calls(draw, mended))
