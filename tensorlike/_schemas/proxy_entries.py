"""Carries what a schema established about a Proxy's entries over to the nodes that read them.

The stock tracer makes a new node for each `batch["obs"]`, which no pass would connect with the value that
the schema checked. Guarding that node too lets passes, and Python's branches, see its shape and dtype.
"""

import operator
import sys

from torch.fx import Proxy

from tensorlike._base.origin import Origin
from tensorlike._base.targets import NodeTarget
from tensorlike._base.torch_private import has_no_node_yet
from tensorlike._guards.bindings import Bindings
from tensorlike._match.patterns import Leaf
from tensorlike._proxies.overrides import Method, Overrides
from tensorlike._proxies.predictions import changes_to
from tensorlike._schemas.entries import text_key
from tensorlike._schemas.failures import origin_of
from tensorlike._schemas.outline import Keys, TensorEntry
from tensorlike._schemas.structure import values_at
from tensorlike._spec.rules import Rules
from tensorlike._spec.spec import Spec

_PLACE = "_tensorlike_place"
_READS: tuple[object, ...] = (operator.getitem, getattr, values_at)


class EntryFollower:
    """Follows the reads of one validated batch, for as long as nothing can have changed it."""

    def __init__(self, tensors: list[TensorEntry], bindings: Bindings, origin: Origin) -> None:
        self._specs: dict[Keys, str] = {entry.path: entry.spec for entry in tensors}
        self._containers: set[Keys] = {entry.path[:n] for entry in tensors for n in range(len(entry.path))}
        self._bindings = bindings
        self._origin = origin
        self._followed: list[Proxy] = []
        self._tensors: dict[Keys, list[Proxy]] = {}

    def follow(self, container: Proxy, path: Keys) -> None:
        self._followed.append(container)
        if _PLACE not in vars(container):
            _FOLLOWING.apply(container)
        vars(container)[_PLACE] = (self, path)

    def read(self, path: Keys, value: Proxy) -> None:
        """Follows or guards `value`, which the model has just read from `path`."""
        if path in self._containers and self._is_unchanged():
            self.follow(value, path)
        elif path in self._specs and self._is_unchanged():
            earlier = self._tensors.setdefault(path, [])
            if not any(changes_to(tensor) for tensor in earlier):
                earlier.append(value)
                metadata = Spec.parse(self._specs[path]).replace(**Rules()._asdict(), requires_grad=None)
                self._bindings.match([Leaf(value, str(metadata), origin_of(path, self._origin))], {})

    def _is_unchanged(self) -> bool:
        """Whether the batch was only read and guarded. Another use, such as `set`, may replace entries."""
        users = [user for proxy in self._followed if not has_no_node_yet(proxy) for user in proxy.node.users]
        return all(user.target in _READS or NodeTarget.of(user.target).is_guard for user in users)


def _getitem(self: Proxy, inherited: Method, key: object) -> object:
    value = inherited(self, key)
    follower, path = vars(self)[_PLACE]
    keys = [text_key(part) for part in (key if isinstance(key, tuple) else (key,))]
    if keys and all(isinstance(part, str) for part in keys):
        follower.read(path + tuple(keys), value)
    return value


def _getattr(self: Proxy, inherited: Method, name: str) -> object:
    value = inherited(self, name)
    follower, path = vars(self)[_PLACE]
    # `batch.values` may be a field, but it may just as well be the container's own method.
    if not hasattr(getattr(sys.modules.get("tensordict"), "TensorDict", dict), name):
        follower.read((*path, name), value)
    return value


_FOLLOWING = Overrides("entries", {"__getitem__": _getitem, "__getattr__": _getattr})
