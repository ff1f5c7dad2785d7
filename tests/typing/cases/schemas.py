"""Schemas, their class form and plans, as a user writes them."""

from typing import Annotated

import torch
from torch import Tensor, nn

import tensorlike as tl
from tensorlike import Schema, SchemaModel, Spec, TensorVisitorPlan


class Outcome(SchemaModel):
    reward: Annotated[Tensor, Spec("batch", finite=True)]


class Step(SchemaModel, batch_size="batch", strict=True):
    obs: Annotated[Tensor, Spec("batch 4", dtype=torch.float32)]
    next: Outcome
    mask: Annotated[Tensor, Spec("batch")] | None = None


def make(obs: Tensor, reward: Tensor) -> Step:
    return Step(obs=obs, next=Outcome(reward=reward))


def total(step: Step) -> Tensor:
    return Step.validate(step).obs.sum() + Step.example(batch=2).next.reward.sum()


def mistakes(step: Step, obs: Tensor) -> None:
    Step(obs=obs)  # error
    Step(obs=1.0, next=step.next)  # error
    step.next.done.sum()  # error
    step.mask.sum()  # error
    Step.example().action.sum()  # error


def validation_keeps_the_type(schema: Schema, batch: dict[str, Tensor]) -> dict[str, Tensor]:
    schema.validate(batch).obs.sum()  # error
    return tl.assert_all_finite(schema.validate(batch, lazy=True))


def a_plan_keeps_the_type(online: nn.Linear, target: nn.Linear) -> nn.Linear:
    plan = TensorVisitorPlan(online)
    plan.map_tensors(target, online, lambda old, new, index: old.lerp(new, 0.1))
    plan.all_tensors(online).sum()  # error
    return plan.map(online, torch.neg)
