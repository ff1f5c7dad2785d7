"""`trace`, and the setting in which every run of a model takes place."""

import contextlib
import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Literal, get_args

from torch import Tensor, nn
from torch.fx import GraphModule

from fx_passes._sandbox.arguments import Example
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
from fx_passes._tracer.scopes.frames import Opener
from tensorlike import SpecError
from tensorlike._internal import without_collections

Leaves = Iterable[type[nn.Module] | nn.Module | str]
Paths = Literal["examples", "all", "flat"]

# Traces share the patches and the random generators.
_one_at_a_time = threading.RLock()


@contextlib.contextmanager
def capturing(
    model: Callable[..., object],
    args: Sequence[object] | None,
    kwargs: dict[str, object] | None,
    leaves: Leaves,
) -> Iterator[Capture]:
    getattr(sys.modules.get("numpy"), "random", None)  # NumPy loads this on first use, too late for a patch
    with _one_at_a_time, without_collections(), turns.taken(), without_compiling():
        model = uncompiled(model)
        info, rewriter = ModelInfo(model, leaves), Rewriter(Opener)
        if args is None and kwargs is None:
            args, kwargs = example_from_annotations(model)
        example = Example(info, () if args is None else args, {} if kwargs is None else kwargs)
        capture, drawing = Capture(info, example, rewriter), isolation.drawing_patches()
        capture.strategy.twins = patching.originals(drawing)
        with turns.lending(info.threads.turn), patching.applied([*isolation.for_every_run(), *drawing]):
            try:
                yield capture
            finally:
                rewriter.restore()
                info.results = None, {}  # which may be large


def trace(
    model: Callable[..., object],
    args: Sequence[object] | None = None,
    kwargs: dict[str, object] | None = None,
    *,
    leaves: Leaves = (),
    also: Iterable[Sequence[object] | dict[str, object]] = (),
    paths: Paths = "examples",
) -> GraphModule:
    """Traces a module, a bound method or a function by running it on an example, and leaves no mark on it.

    The result gives what the model would, or raises: a decision that Python took only one way is an
    assumption in the graph, which `list_guards` shows. Sizes and the lengths of loops stay dynamic.
    Without `args` and `kwargs`, the example is made from the annotations of a `@checked` model.

    `also` has more examples, each a tuple of arguments or a dict of keyword arguments, whose paths the result
    serves too. `paths="all"` also follows the sides that no example takes, and `paths="flat"` makes a graph
    without branches and loops.

    `leaves` names the submodules, by class, instance or qualified name, that run as written, as those
    of `torch.nn` do. What a graph cannot express raises `torch.fx.proxy.TraceError`, with the line.

    >>> layer = nn.TransformerEncoderLayer(8, 2, batch_first=True)
    >>> traced = fx_passes.trace(layer, (torch.rand(4, 10, 8),))
    >>> traced(torch.rand(7, 3, 8)).shape
    torch.Size([7, 3, 8])
    """
    if paths not in get_args(Paths):
        raise SpecError(f"paths must be one of {', '.join(map(repr, get_args(Paths)))}, got {paths!r}")
    with capturing(model, args, kwargs, leaves) as capture:
        examples = _examples(capture.info, also)
        if examples and paths == "flat":
            raise SpecError('a flat graph has one path, so paths="flat" takes no also=')
        tracing = ModeTracer(capture, examples, paths)
        traced = tracing.run()
    traced.meta[EXAMPLE] = outline_of(capture.example.values)
    traced.meta["unexplored"] = {
        str(site).splitlines()[0]: why for site, why in sorted(tracing.unexplored.items())
    }
    for site, pin in tracing.pins().items():
        problem = capture.strategy.problem_at(site)
        reason = "Python needs a plain number" if problem is None else f"a loop must be unrolled ({problem})"
        message = f"tracing pins {pin}, because {reason} at {site}"
        warnings.warn_explicit(message, UserWarning, site.file, site.line)
    return traced


def _examples(info: ModelInfo, also: object) -> list[Example]:
    if isinstance(also, (Tensor, dict, str)) or not isinstance(also, Iterable):
        raise SpecError(f"also must be a list of examples, such as [(x,)], got {type(also).__name__}")
    examples = []
    for position, each in enumerate(also):
        if not isinstance(each, (tuple, list, dict)) or hasattr(each, "_fields"):
            expected = "a tuple of arguments, such as (x,), or a dict of keyword arguments"
            raise SpecError(f"also[{position}] must be {expected}, got {type(each).__name__}")
        try:
            examples.append(Example(info, (), each) if isinstance(each, dict) else Example(info, each, {}))
        except SpecError as error:
            raise SpecError(f"also[{position}]: {error}") from None
    return examples
