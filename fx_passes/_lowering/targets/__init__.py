"""One class for each way of saving a lowered module. It imports the emitter and the edits, but no check.

To add one, subclass `Target` or `CompilerTarget` in a new file, and name it here and in `lower_guards`.
"""

from fx_passes._lowering.targets.base import Target
from fx_passes._lowering.targets.export import ExportTarget
from fx_passes._lowering.targets.fx import FxTarget
from fx_passes._lowering.targets.onnx.target import OnnxTarget
from fx_passes._lowering.targets.script.target import ScriptTarget
from tensorlike import SpecError

_TARGETS: dict[str, type[Target]] = {
    kind.name: kind for kind in (FxTarget, ScriptTarget, ExportTarget, OnnxTarget)
}


def target_named(name: object) -> type[Target]:
    if not isinstance(name, str) or name not in _TARGETS:
        *others, last = map(repr, _TARGETS)
        raise SpecError(f"target must be {', '.join(others)} or {last}, got {name!r}")
    return _TARGETS[name]
