"""`GuardReport`: what a pass did with each guard."""

import dataclasses

from tensorlike._internal import stored_in


@stored_in("fx_passes._report")
@dataclasses.dataclass(frozen=True)
class GuardReport:
    """The guards that were `proved` and removed, `hoisted` to the inputs, or `merged` into one.

    `kept` lists those of the result, and `rests_on` what the proofs take for granted.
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
