"""What a call gave and left behind, so that the graph's can be held against the model's own."""

from typing import Any

from torch import Tensor

from fx_passes._differences import flattened
from fx_passes._tracer.effects import Effects

Outcome = dict[str, Any]


def outcome(result: Any, inputs: dict[str, Any], effects: Effects) -> Outcome:
    parts = {**flattened(result, "result"), **flattened(inputs, "arguments")}
    if effects.wrote:  # the sandbox is about to undo that
        for path, part in parts.items():
            if isinstance(part, Tensor):
                parts[path] = part.detach().clone().requires_grad_(part.requires_grad)
    return parts
