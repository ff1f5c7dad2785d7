"""Blocks of steps, and the small steps that stand around them."""

import operator

from fx_passes._tracer.values.steps import Role, Step, substituted


class Block:
    """The steps of a side or of a loop's body. They begin with its placeholders, and end with its output."""

    def __init__(self, word: str, own: list[Step], steps: list[Step], operands: list[Step]) -> None:
        """It takes its `own` placeholders, and then one for each of the `operands`."""
        inputs = [step_like(operand, "placeholder", "", role=Role.OPERATION) for operand in operands]
        table = Replacements(zip(operands, inputs, strict=True))
        self.word = word
        self.steps: list[Step] = [*own, *inputs, *map(table.copy_of, steps)]
        positions = {step: (..., position) for position, step in enumerate(self.steps)}
        contents = [
            (
                step.op,
                step.op == "placeholder" or step.target,
                substituted((step.args, step.kwargs), positions),
            )
            for step in self.steps
        ]
        self._text: str = repr(contents)

    def __repr__(self) -> str:
        """Equal for blocks that do the same."""
        return self._text


class Replacements(dict[Step, object]):
    """What takes the place of each step. Any other stands for itself."""

    def __missing__(self, step: Step) -> object:
        return step

    def copy_of(self, step: Step) -> Step:
        self[step] = copy = step.using(self)
        return copy


def step_like(like: Step, op: str, target: object, *args: object, role: Role = Role.LOOKUP) -> Step:
    """A new step from the same line."""
    step = Step(op, target, args, {}, role, like.site)
    step.modules = like.modules
    return step


def item_of(source: Step, position: int) -> Step:
    return step_like(source, "call_function", operator.getitem, source, position)


def output_like(like: Step, results: object) -> Step:
    return step_like(like, "output", "output", results, role=Role.OPERATION)


def free_in(*sides: list[Step]) -> list[Step]:
    """The steps that these use, and that stand outside them."""
    own = {step for steps in sides for step in steps}
    used = (source for steps in sides for step in steps for source in reversed([*step.inputs()]))
    return [source for source in dict.fromkeys(used) if source not in own]
