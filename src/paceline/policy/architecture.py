"""The shape of a policy's networks: all that is needed, besides weights, to build them again."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from paceline.policy.distribution import ActionDistribution
from paceline.spaces import Array, Layout

_WIDE_BOUND = 1e6
SCALINGS = ("scales_images", "scales_wide_actions")


@dataclass(frozen=True)
class Architecture:
    """The actor's input is the observation's features, then the agent's identity if `actor_identity`.

    The critic's is the features, the identity if there is a roster, and then the global state.

    An MLP's weights are `actor.0.weight` [outputs, inputs], `actor.0.bias`, `actor.1.weight` and so on,
    the same under `critic`, and `log_std` [gaussians] if the action has Box parts.
    """

    layout: Layout
    hidden: tuple[int, ...] = (64, 64)
    activation: str = "tanh"
    recurrent: str | None = None
    recurrent_size: int = 64
    share_encoder: bool = True
    custom: tuple[str, ...] = ()
    """Which of encoder, actor and critic are the user's own modules."""
    roster: tuple[str, ...] = ()
    """The agents that identities stand for. Empty if neither network sees one."""
    actor_identity: bool = False
    state_size: int = 0
    frame_stack: int = 1
    """How many frames the layout's observation holds, oldest first."""
    scales_images: bool = False
    """Whether the CNN scales pixels by their bounds, where those are not 0 and 255."""
    scales_wide_actions: bool = False
    """Whether Box actions are scaled to real bounds beyond a million too."""

    def with_scaling(self) -> "Architecture":
        """With each kind of scaling that makes a difference. Networks of format 1 have neither."""
        images, action = self.layout.observation.images, self.layout.action
        unusual = any(part.space.low.any() or (part.space.high != 255).any() for part in images)
        return dataclasses.replace(
            self,
            scales_images=unusual and "encoder" not in self.custom,
            scales_wide_actions=not np.array_equal(action.box_ranges(), action.box_ranges(_WIDE_BOUND)),
        )

    @cached_property
    def distribution(self) -> ActionDistribution:
        return ActionDistribution(self.layout.action, np.inf if self.scales_wide_actions else _WIDE_BOUND)

    @property
    def memory_size(self) -> int:
        """The width of the actor's recurrent state, and of the critic's. An LSTM's is h and then c."""
        return {None: 0, "gru": 1, "lstm": 2}[self.recurrent] * self.recurrent_size

    @property
    def features(self) -> int:
        """The width of the observation's features with the identity."""
        return self.layout.observation.features + len(self.roster)

    @property
    def actor_inputs(self) -> int:
        return self.features if self.actor_identity else self.layout.observation.features

    @property
    def beyond_mlp(self) -> str | None:
        """What makes this more than two plain MLPs, in words."""
        if self.custom:
            return f"your own {' and '.join(self.custom)} module"
        if self.recurrent:
            return f"a recurrent network ({self.recurrent})"
        if self.layout.observation.images:
            return "a CNN for image observations (flatten them in the environment to use an MLP)"
        return None

    def mlp_sizes(self) -> dict[str, tuple[int, ...]]:
        """The widths of each MLP from its input to its output."""
        return {
            "actor": (self.actor_inputs, *self.hidden, self.layout.action.outputs),
            "critic": (self.features + self.state_size, *self.hidden, 1),
        }

    def mlp_shapes(self) -> dict[str, tuple[int, ...]]:
        """The name and shape of each weight."""
        shapes: dict[str, tuple[int, ...]] = {}
        for network, sizes in self.mlp_sizes().items():
            for layer, (inputs, outputs) in enumerate(pairwise(sizes)):
                shapes[f"{network}.{layer}.weight"] = (outputs, inputs)
                shapes[f"{network}.{layer}.bias"] = (outputs,)
        if self.layout.action.gaussians:
            shapes["log_std"] = (self.layout.action.gaussians,)
        return shapes

    def mlp_weights(self, seed: int, initial_std: float) -> dict[str, Array]:
        """Orthogonal weights. The actor's last layer is small, so that it starts close to uniform."""
        generator = np.random.default_rng(seed)
        gains = {f"actor.{len(self.hidden)}.weight": 0.01, f"critic.{len(self.hidden)}.weight": 1.0}
        weights = {}
        for name, shape in self.mlp_shapes().items():
            if name.endswith("weight"):
                weights[name] = gains.get(name, np.sqrt(2)) * _orthogonal(generator, *shape)
            else:
                weights[name] = np.full(shape, np.log(initial_std) if name == "log_std" else 0.0)
        return {name: np.ascontiguousarray(weight, np.float32) for name, weight in weights.items()}

    def to_data(self) -> dict[str, Any]:
        data = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        data = {key: value for key, value in data.items() if value or key not in SCALINGS}
        return data | {"layout": self.layout.description}

    @staticmethod
    def from_data(data: Mapping[str, Any]) -> "Architecture":
        fields: dict[str, Any] = {
            key: tuple(each) if isinstance(each, list) else each for key, each in data.items()
        }
        fields["layout"] = Layout.parse(data["layout"])
        return Architecture(**fields)


def _orthogonal(generator: np.random.Generator, rows: int, columns: int) -> Array:
    q, r = np.linalg.qr(generator.standard_normal((max(rows, columns), min(rows, columns))))
    q *= np.sign(np.diag(r))
    return q if rows >= columns else q.T
