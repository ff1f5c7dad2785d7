"""The reports that passes leave in the `meta` of their results. Saved modules hold them."""

import dataclasses

from tensorlike._internal import stored_in


@stored_in("fx_passes._report")
@dataclasses.dataclass(frozen=True)
class GuardReport:
    """What a pass did with each guard: `proved` and removed, `hoisted` to the inputs, or `merged` into one.

    `kept` lists those of the result, and `rests_on` what the proofs take for granted.

    >>> def double(x):
    ...     return tl.assert_rank(tl.assert_shape(x, "batch 4") * 2, 2)
    >>> report = fx_passes.prove_guards(torch.fx.symbolic_trace(double)).meta["prove_guards"]
    >>> len(report.proved), len(report.kept)
    (1, 1)
    """

    proved: tuple[str, ...] = ()
    hoisted: tuple[str, ...] = ()
    merged: tuple[str, ...] = ()
    kept: tuple[str, ...] = ()
    rests_on: tuple[str, ...] = ()

    def __str__(self) -> str:
        lines = []
        for name, entries in vars(self).items():
            if entries:
                lines += [f"{name.replace('_', ' ')}:", *(f"  {entry}" for entry in entries)]
        return "\n".join(lines) or "there are no guards"


@stored_in("fx_passes._reuse_storage")
@dataclasses.dataclass(frozen=True)
class ReuseReport:
    """`rewritten` maps each changed node's name to the operands that it may overwrite, best first."""

    rewritten: dict[str, tuple[str, ...]]

    def __str__(self) -> str:
        lines = [f"{node} overwrites {' or '.join(operands)}" for node, operands in self.rewritten.items()]
        return "\n".join(lines) or "no operation has a dead operand"
