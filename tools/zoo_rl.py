"""Policies and networks of Stable-Baselines3 and torchrl."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from zoo_cases import Builder, Maker, case, floats


def _space(name: str) -> Any:
    from gymnasium import spaces

    return {
        "vector": spaces.Box(-1, 1, (7,)),
        "torque": spaces.Box(-2, 2, (3,)),
        "pixels": spaces.Box(0, 255, (3, 36, 36), "uint8"),
        "choice": spaces.Discrete(4),
        "choices": spaces.MultiDiscrete([3, 2]),
        "switches": spaces.MultiBinary(3),
        "mixed": spaces.Dict(position=spaces.Box(-1, 1, (7,)), room=spaces.Discrete(4)),
    }[name]


_OBSERVATIONS: dict[str, Maker] = {
    "vector": floats((7,)),
    "pixels": lambda batch, _: (torch.randint(256, (batch, 3, 36, 36), dtype=torch.uint8),),
    "choice": lambda batch, _: (torch.randint(4, (batch,)),),
    "choices": lambda batch, _: (torch.randint(2, (batch, 2)),),
    "mixed": lambda batch, _: ({"position": torch.randn(batch, 7), "room": torch.randint(4, (batch,))},),
}


def _policy(path: str, sees: str, does: str, part: str = "", **options: Any) -> Builder:
    def construct() -> nn.Module:
        algorithm, _, name = path.partition(".")
        kind = getattr(importlib.import_module(f"stable_baselines3.{algorithm}"), name)
        return kind(_space(sees), _space(does), lambda _: 1e-3, **options).get_submodule(part)

    return case(construct, floats((7,), (3,)) if part == "critic" else _OBSERVATIONS[sees])


def _torchrl(construct: Callable[[Any], nn.Module], make: Maker) -> Builder:
    return case(lambda: construct(importlib.import_module("torchrl.modules")), make)


def _keyed(batch: int, length: int) -> tuple[Any]:
    from tensordict import TensorDict

    entries = {"observation": torch.randn(batch, 7), "action": torch.rand(batch, 3)}
    return (TensorDict({**entries, "is_init": torch.zeros(batch, 1, dtype=torch.bool)}, [batch]),)


def _actor(modules: Any, distribution: str) -> nn.Module:
    from tensordict.nn import TensorDictModule

    net = nn.Sequential(nn.Linear(7, 6), modules.NormalParamExtractor())
    keys = ["loc", "scale"]
    return modules.ProbabilisticActor(
        TensorDictModule(net, ["observation"], keys),
        in_keys=keys,
        distribution_class=getattr(modules, distribution),
        return_log_prob=True,
    )


_WIDTHS = {"num_cells": 12, "depth": 2}
_FILTERS = {"num_cells": [4, 4], "kernel_sizes": 3, "strides": 1, "paddings": 0}
_FRAME = (3, 12, 12)

CASES: dict[str, Builder] = {
    "sb3/ppo_choice": _policy("ppo.MlpPolicy", "vector", "choice"),
    "sb3/ppo_torque": _policy("ppo.MlpPolicy", "vector", "torque"),
    "sb3/ppo_choices": _policy("ppo.MlpPolicy", "choices", "choices"),
    "sb3/ppo_switches": _policy("ppo.MlpPolicy", "choice", "switches"),
    "sb3/ppo_sde": _policy("ppo.MlpPolicy", "vector", "torque", use_sde=True),
    "sb3/ppo_pixels": _policy("ppo.CnnPolicy", "pixels", "choice"),
    "sb3/ppo_mixed": _policy("ppo.MultiInputPolicy", "mixed", "torque"),
    "sb3/dqn": _policy("dqn.MlpPolicy", "vector", "choice"),
    "sb3/dqn_q_net": _policy("dqn.CnnPolicy", "pixels", "choice", "q_net"),
    "sb3/sac": _policy("sac.MlpPolicy", "vector", "torque"),
    "sb3/sac_sde": _policy("sac.MlpPolicy", "vector", "torque", use_sde=True),
    "sb3/sac_critic": _policy("sac.MlpPolicy", "vector", "torque", "critic"),
    "sb3/td3": _policy("td3.MultiInputPolicy", "mixed", "torque"),
    "torchrl/MLP": _torchrl(lambda m: m.MLP(10, (2, 2), dropout=0.2, **_WIDTHS), floats((7,), (3,))),
    "torchrl/ConvNet": _torchrl(lambda m: m.ConvNet(3, **_FILTERS), floats((None, *_FRAME))),
    "torchrl/DuelingCnnDQNet": _torchrl(lambda m: m.DuelingCnnDQNet(4, 1, _FILTERS, _WIDTHS), floats(_FRAME)),
    "torchrl/DdpgCnnQNet": _torchrl(lambda m: m.DdpgCnnQNet(_FILTERS), floats(_FRAME, (3,))),
    "torchrl/NoisyLinear": _torchrl(lambda m: m.NoisyLinear(7, 4), floats((7,))),
    "torchrl/GRUCell": _torchrl(lambda m: m.GRUCell(7, 4), floats((7,), (4,))),
    "torchrl/LSTM": _torchrl(lambda m: m.LSTM(7, 4, 2, batch_first=True), floats((5, 7))),
    "torchrl/QMixer": _torchrl(lambda m: m.QMixer((7,), 6, 2, "cpu"), floats((None, 2, 1), (None, 7))),
    "torchrl/MultiAgentMLP": _torchrl(
        lambda m: m.MultiAgentMLP(7, 3, 2, centralized=True, share_params=False, **_WIDTHS), floats((2, 7))
    ),
    "torchrl/MultiAgentConvNet": _torchrl(
        lambda m: m.MultiAgentConvNet(2, False, False, in_features=3, **_FILTERS), floats((2, *_FRAME))
    ),
    "torchrl/RSSMPosterior": _torchrl(lambda m: m.RSSMPosterior(12, 4), floats((7,), (3,))),
    "torchrl/ObsDecoder": _torchrl(lambda m: m.ObsDecoder(channels=2), floats((7,), (3,))),
    "torchrl/BatchRenorm1d": _torchrl(lambda m: m.BatchRenorm1d(7, warmup_steps=3), floats((7,))),
    "torchrl/ConsistentDropout": _torchrl(lambda m: m.ConsistentDropout(0.3), floats((7,))),
    "torchrl/ValueOperator": _torchrl(lambda m: m.ValueOperator(nn.Linear(7, 1)), _keyed),
    "torchrl/QValueActor": _torchrl(
        lambda m: m.QValueActor(nn.Linear(7, 3), action_space="categorical"), _keyed
    ),
    "torchrl/TanhNormal": _torchrl(functools.partial(_actor, distribution="TanhNormal"), _keyed),
    "torchrl/TruncatedNormal": _torchrl(functools.partial(_actor, distribution="TruncatedNormal"), _keyed),
    "torchrl/GRUModule": _torchrl(
        lambda m: m.GRUModule(input_size=7, hidden_size=4, in_key="observation", out_key="features"), _keyed
    ),
    "torchrl/LSTMModule": _torchrl(
        lambda m: m.LSTMModule(input_size=7, hidden_size=4, in_key="observation", out_key="features"), _keyed
    ),
}
