"""Holds one traced module against its model over a run of calls."""

import collections
import contextlib
import copy
import pickle
import random
import warnings

import numpy as np
import pytest
import torch
from torch import nn

import tensorlike as tl
from fx_passes import trace

_values = torch.Generator().manual_seed(0)


def noise(*shape):
    return torch.randn(*shape, generator=_values)


def sequences(*lengths):
    return [(noise(length, 2, 3),) for length in lengths]


def batches(count=12, scale=3):
    return [(noise(4, 3) * scale,) for _ in range(count)]


class Forms(list):
    """Models, each with its example, further calls, and options for `trace`."""

    def add(self, example, *calls, **options):
        def register(model):
            self.append(pytest.param(model, (example, *calls), options, id=model.__name__))
            return model

        return register

    def each(self):
        return pytest.mark.parametrize(("form", "calls", "options"), self)


def outcome(seed, function, call):
    """The result, what is left in the arguments, and the next draw of each generator. Or the error."""
    torch.manual_seed(seed), random.seed(seed), np.random.seed(seed)
    call = copy.deepcopy(call)
    try:
        result = function(**call) if isinstance(call, dict) else function(*call)
    except Exception as error:  # noqa: BLE001  # that is the outcome
        return error
    return result, call, random.random(), np.random.rand(), torch.rand(1)


def state_of(model):
    if not isinstance(model, nn.Module):
        return {}
    own = {
        name: value for name, value in vars(model).items() if name[0] != "_" and not hasattr(value, "random")
    }
    return own | model.state_dict()


def assert_same(ours, theirs):
    assert type(ours) is type(theirs)
    if isinstance(ours, dict):
        assert_same(list(ours.items()), list(theirs.items()))
    elif isinstance(ours, (list, tuple, collections.deque)):
        for one, other in zip(ours, theirs, strict=True):
            assert_same(one, other)
    elif isinstance(ours, (float, torch.Tensor, np.ndarray)):
        torch.testing.assert_close(ours, theirs, equal_nan=True)
    else:
        assert ours == theirs


def assert_follows(form, calls, options, may_reject=False):
    """The module and a pickled one do what the model does. Or they reject a later call, if they may."""
    torch.manual_seed(0)
    model = form() if isinstance(form, type) else form
    twins = [copy.deepcopy(model) for _ in range(2)]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore" if may_reject else "error", "tracing pins")
        modules = [trace(model, calls[0], **options)]
    assert_same(state_of(model), state_of(twins[0]))
    with contextlib.suppress(*(AttributeError, pickle.PicklingError) if may_reject else ()):
        modules.append(pickle.loads(pickle.dumps(modules[0])))
    for module, twin in zip(modules, twins, strict=False):
        for seed, call in enumerate(calls):
            ours, theirs = outcome(seed, module, call), outcome(seed, twin, call)
            if may_reject and seed and isinstance(ours, tl.GuardError):
                break
            if isinstance(theirs, Exception):
                assert isinstance(ours, Exception)
                continue
            if isinstance(ours, Exception):
                raise ours
            assert_same(ours, theirs)
            if module is modules[0]:
                assert_same(state_of(model), state_of(twin))
