"""`GuardedPolicy`: a policy between the guards that its environment's spaces give."""

from collections.abc import Callable
from typing import Any

from torch import nn

from tensorlike._base.errors import SpecError
from tensorlike._base.stored import stored_in
from tensorlike._guards.dims import Dims
from tensorlike._schemas.schema import Schema
from tensorlike._schemas.spaces import ACTION, OBSERVATION, spaces_of_environment


@stored_in("tensorlike")
class GuardedPolicy(nn.Module):
    """Calls `policy(obs)`, and holds `obs` and the result against the spaces of a Gymnasium environment.

    `env` may be a vector environment, or a dict of spaces under "obs" and "action". `batch` and `dtype` are
    as for `Schema.from_gymnasium`. Give `actions=False` if the policy returns something else, such as logits
    or values. `observations` is the schema of its input, and `policy` the model itself.

    >>> import gymnasium
    >>> policy = tl.GuardedPolicy(lambda obs: obs.argmax(-1), gymnasium.make("CartPole-v1"))
    >>> policy(torch.tensor([[0.0, 0.0, 0.0, 1.0]]))
    Traceback (most recent call last):
    tensorlike.GuardError: action: expected values in [0, 1], got 1 of 1 bad values in i64[1]
      first at [0] = 3
      guard at ...
    """

    def __init__(
        self,
        policy: Callable[..., object],
        env: object,
        *,
        actions: bool = True,
        batch: str = "batch",
        dtype: object = None,
    ) -> None:
        super().__init__()
        spaces = spaces_of_environment(env)
        if spaces is None or not callable(policy):
            got = f"{type(policy).__name__} and {type(env).__name__}"
            raise SpecError(
                "GuardedPolicy takes a module or a function, and then an environment or "
                f"{{'obs': space, 'action': space}}; got {got}"
            )
        if actions and ACTION not in spaces:
            raise SpecError(f"GuardedPolicy needs a space under {ACTION!r}, or actions=False")
        self.policy = policy
        # Other keys in a dict, such as a reward, do a policy no harm.
        self.observations: Schema = Schema.from_gymnasium(spaces[OBSERVATION], batch, dtype=dtype).replace(
            strict=False
        )
        self._input: Schema = Schema({OBSERVATION: self.observations})
        self._output: Schema | None = None
        if actions:
            self._output = Schema.from_gymnasium({ACTION: spaces[ACTION]}, batch, dtype=dtype).replace(
                strict=False
            )

    def forward(self, obs: object) -> Any:
        """The policy's result for `obs`, which shares its batch size."""
        dims = Dims()
        self._input.validate({OBSERVATION: obs}, dims=dims)
        action = self.policy(obs)
        if self._output is not None:
            self._output.validate({ACTION: action}, dims=dims)
        return action
