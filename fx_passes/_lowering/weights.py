"""Finds the parameters and buffers that a lowered graph uses, so that a file can do without the others."""

import copy
import itertools

from torch import nn
from torch.fx import Graph
from torch.nn.utils.parametrize import is_parametrized

from fx_passes._live.state_nodes import ATTRIBUTE_PATH, attribute_taken_by
from fx_passes._torch_private.modules import BUFFERS, MODULES, PARAMETERS, UNSAVED_BUFFERS


def paths_used_by(graph: Graph) -> set[str]:
    """What it calls and reads. A submodule from which it only takes a tensor is not among them."""
    paths = {str(node.target) for node in graph.find_nodes(op="call_module")}
    for node in graph.nodes:
        is_holder = node.users and all(ATTRIBUTE_PATH in user.meta for user in node.users)
        if (path := attribute_taken_by(node)) is not None and (ATTRIBUTE_PATH in node.meta or not is_holder):
            paths.add(path)
    return paths


def _is_used(name: str, paths: set[str]) -> bool:
    """Whether a qualified name lies within one of the `paths`."""
    return not paths.isdisjoint(itertools.accumulate(name.split("."), "{}.{}".format))


def is_needed(module: nn.Module, name: str, paths: set[str]) -> bool:
    """Whether a submodule is used, leads to something that is, or has no weights to be rid of."""
    is_on_the_way = not name or any(path.startswith(f"{name}.") for path in paths)
    return is_on_the_way or _is_used(name, paths) or not _has_weights(module)


def _has_weights(module: nn.Module) -> bool:
    return any(True for _ in itertools.chain(module.parameters(), module.buffers()))


def drop_unused(module: nn.Module, paths: set[str], prefix: str = "") -> None:
    """Changes only `module` itself: a submodule that may lose something is replaced by a shallow copy."""
    tables = vars(module)
    for table in (PARAMETERS, BUFFERS):
        tables[table] = {name: each for name, each in tables[table].items() if _is_used(prefix + name, paths)}
    tables[UNSAVED_BUFFERS] = tables[UNSAVED_BUFFERS] & tables[BUFFERS].keys()
    children = tables[MODULES] = dict(tables[MODULES])
    for name, child in list(children.items()):
        if child is None or _is_used(path := prefix + name, paths):
            continue
        if not is_needed(child, path, paths):
            del children[name]
        elif _has_weights(child) and not is_parametrized(child):  # whose class computes its tensors
            children[name] = _holder_like(child)
            drop_unused(children[name], paths, f"{path}.")


def _holder_like(module: nn.Module) -> nn.Module:
    """A shallow copy without the `forward`, which TorchScript would compile although it lacks its weights."""
    if type(module).forward in (nn.Module.forward, nn.Sequential.forward):
        return copy.copy(module)
    holder = nn.Module()
    vars(holder).update(vars(module))
    return holder
