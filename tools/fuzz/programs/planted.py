"""Faults to plant in the library, which show that the fuzzer can fail. Each is a context manager."""

from functools import partial
from unittest.mock import patch

from fx_passes._lowering.targets.fx import FxTarget
from fx_passes._passes.prove import Proofs
from fx_passes._tracer.values.assumptions import Assumptions

PLANTS = {
    # The tracer forgets what the example decided.
    "tracer": partial(patch.object, Assumptions, "require", lambda *_, **__: None),
    # Every guard counts as proved.
    "pass": partial(patch.object, Proofs, "proved", lambda proofs: set(proofs.guards)),
    # Guards are lowered to nothing.
    "lowering": partial(patch.object, FxTarget, "_assert", lambda *_, **__: None),
}
