"""How the runs of one trace treat the model. Earlier runs set this for later ones."""

import dataclasses

from fx_passes._sandbox.state.entries import Change


@dataclasses.dataclass
class Strategy:
    uses_real_bools: bool = False  # and real numbers of its state: the model can tell stand-ins from them
    compares_identity: bool = False  # the model has a line such as `y is x`
    keeps_identity: bool = False  # it must see which results are one object
    mode_changes_state: bool = False  # its `train()` does more than set flags
    # What a plain run changes, by the id of the holder and the key.
    assigned: dict[tuple[int, object], Change] = dataclasses.field(default_factory=dict)
    # By id, the hooks that keep what they see. The graph calls them, since tracing through would lose that.
    stateful_hooks: dict[int, object] = dataclasses.field(default_factory=dict)

    def is_stateful_hook(self, code: object) -> bool:
        return any(getattr(hook, "__code__", None) == code for hook in self.stateful_hooks.values())
