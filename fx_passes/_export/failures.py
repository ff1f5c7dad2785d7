"""Turns what goes wrong in torch's exporters into a refusal that has the user's line and a remedy."""

import contextlib
import inspect
import linecache
import logging
import re
import traceback
import warnings
from collections.abc import Iterator

from torch.fx import GraphModule, Node

from tensorlike import SpecError
from tensorlike._internal import Site, author_of

_LOGGERS = ("torch.onnx", "torch._export.serde.serialize")
_MADE: re.Pattern[str] = re.compile(r"(?:^|;  )(\w+)(?: : .*?)? = ")  # an item assignment is named second
_PIN: re.Pattern[str] = re.compile(r"export pins this (\w+) to the example: (.*)")
_IF_ON_DATA = "Export cannot decide that by a tensor's values; compute it with tensors, as torch.where does"
_OTHERWISE = "Write that with other operations, or use lower_guards with the target 'script' or 'fx'"


@contextlib.contextmanager
def exporting(what: str, lowered: GraphModule | None = None) -> Iterator[None]:
    """Keeps torch's notes on its own workings from the user, and puts the cause of a failure first."""
    levels = {logger: logger.level for logger in map(logging.getLogger, _LOGGERS)}
    for logger in levels:
        logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            for category in (FutureWarning, DeprecationWarning):
                warnings.simplefilter("ignore", category)
            warnings.filterwarnings("ignore", "Exporting a model while it is in training|.*_flat_weights")
            yield
    except Exception as error:
        causes: list[BaseException] = [error]
        while (cause := causes[-1].__cause__) is not None and not isinstance(causes[-1], SpecError):
            causes.append(cause)
        reason = str(causes[-1]).strip().partition("\n\n")[0]
        if isinstance(causes[-1], SpecError):
            raise SpecError(reason) from error
        site = None if lowered is None else _users_line(causes, lowered)
        where = "" if site is None else f"\n{site.stack_trace.rstrip()}"
        remedy = _IF_ON_DATA if "data-dependent" in reason else _OTHERWISE
        raise SpecError(f"cannot {what}: {reason}{where}\n  {remedy}.") from error
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)


def _users_line(causes: list[BaseException], lowered: GraphModule) -> Site | None:
    """It comes from the line of generated code that ran, or that made the node which torch has in hand."""
    graphs = [each for each in lowered.modules() if isinstance(each, GraphModule)]
    by_file = {inspect.getfile(type(each).forward): each.graph for each in graphs}
    places: list[tuple[str, int]] = []
    sites: list[Site] = []
    for frame, line in (each for cause in causes for each in traceback.walk_tb(cause.__traceback__)):
        places.append((frame.f_code.co_filename, line))
        if isinstance(node := frame.f_locals.get("node"), Node):
            sites += filter(None, [Site.of_node(node)])
            places += [
                (at[1], int(at[2])) for at in re.finditer(r'"(.+)", line (\d+)', node.stack_trace or "")
            ]
    for file, line in reversed(places):
        made = _MADE.search(linecache.getline(file, line).strip())
        for node in by_file[file].nodes if made and file in by_file else ():
            if made and node.name == made[1] and (site := Site.of_node(node)):
                return site
    return next((site for site in reversed(sites) if author_of(site.file) == "user"), None)


@contextlib.contextmanager
def naming_pins() -> Iterator[None]:
    """A refusal of a file whose branches or loops were pinned begins with those. Else they are warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", "export pins")
        try:
            yield
        except SpecError as error:
            pins = {
                f"cannot export the {found[1]} at {each.filename}:{each.lineno}: {found[2]}": None
                for each in caught
                if (found := _PIN.match(str(each.message)))
            }
            if not pins:
                raise
            raise SpecError("\n".join([*pins, f"Pinned to the example, {error}"])) from error
    for message, category, file, line in {
        (str(x.message), x.category, x.filename, x.lineno): None for x in caught
    }:
        warnings.warn_explicit(message, category, file, line)
