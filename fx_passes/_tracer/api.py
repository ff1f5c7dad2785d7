"""`trace`, and the setting in which every run of a model takes place."""

import contextlib
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Literal

from torch import nn
from torch.fx import GraphModule

from fx_passes._sandbox.arguments import Example
from fx_passes._sandbox.collector import without_collections
from fx_passes._sandbox.examples import example_from_annotations
from fx_passes._sandbox.model import ModelInfo
from fx_passes._sandbox.outlines import EXAMPLE, outline_of
from fx_passes._sandbox.turns import turns
from fx_passes._torch_private.execution import without_compiling
from fx_passes._torch_private.modules import uncompiled
from fx_passes._tracer.capture import Capture
from fx_passes._tracer.modes import ModeTracer
from fx_passes._tracer.recording import isolation, patching
from fx_passes._tracer.rewriting.functions import Rewriter
from fx_passes._tracer.scopes.loops import Opener

Leaves = Iterable[type[nn.Module] | nn.Module | str]

# Traces share the patches and the random generators.
_one_at_a_time = threading.RLock()


@contextlib.contextmanager
def capturing(
    model: Callable[..., object],
    args: Sequence[object] | None,
    kwargs: dict[str, object] | None,
    leaves: Leaves,
) -> Iterator[Capture]:
    with _one_at_a_time, without_collections(), turns.taken(), without_compiling():
        model = uncompiled(model)
        info, rewriter = ModelInfo(model, leaves), Rewriter(Opener)
        if args is None and kwargs is None:
            args, kwargs = example_from_annotations(model)
        example = Example(info, () if args is None else args, {} if kwargs is None else kwargs)
        with turns.lending(info.threads.turn), patching.applied(isolation.for_every_run()):
            try:
                yield Capture(info, example, rewriter)
            finally:
                rewriter.restore()


def trace(
    model: Callable[..., object],
    args: Sequence[object] | None = None,
    kwargs: dict[str, object] | None = None,
    *,
    leaves: Leaves = (),
    also: Iterable[Sequence[object] | dict[str, object]] = (),
    paths: Literal["examples", "all", "flat"] = "flat",
) -> GraphModule:
    """Traces a module, a bound method or a function by running it on an example, and leaves no mark on it.

    The result gives what the model would, or raises: each decision that Python took from the example
    is an assumption in the graph, which `list_guards` shows. Sizes stay dynamic wherever Python allows.
    Without `args` and `kwargs`, the example is made from the annotations of a `@checked` model.

    `leaves` names the submodules, by class, instance or qualified name, that run as written, as those
    of `torch.nn` do. What a graph cannot express raises `torch.fx.proxy.TraceError`, with the line.

    >>> layer = nn.TransformerEncoderLayer(8, 2, batch_first=True)
    >>> traced = fx_passes.trace(layer, (torch.rand(4, 10, 8),))
    >>> traced(torch.rand(7, 3, 8)).shape
    torch.Size([7, 3, 8])
    """
    with capturing(model, args, kwargs, leaves) as capture:
        tracing = ModeTracer(
            capture,
            [Example(capture.info, *(((), each) if isinstance(each, dict) else (each, {}))) for each in also],
            paths,
        )
        traced = tracing.run()
    traced.meta[EXAMPLE] = outline_of(capture.example.values)
    pins = {
        site: pin
        for record in tracing.records.values()
        for site, pin in record.recorder.assumptions.pins.items()
    }
    for site, pin in pins.items():
        message = f"tracing pins {pin}, because Python needs a plain number at {site}"
        warnings.warn_explicit(message, UserWarning, site.file, site.line)
    return traced
