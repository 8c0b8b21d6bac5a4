"""The shape of a policy's networks: all that is needed, besides weights, to build them again."""

import dataclasses
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from paceline.policy.distribution import ActionDistribution
from paceline.policy.layers import Cnn, Dense, Layer, OwnModule, Recurrent, Shapes
from paceline.spaces import Array, Layout

_WIDE_BOUND = 1e6
SCALINGS = ("scales_images", "scales_wide_actions")


@dataclass(frozen=True)
class Architecture:
    """The actor's input is the observation's features, then the agent's identity if `actor_identity`.

    The critic's is the features, the identity if there is a roster, and then the global state.

    Besides its layers' weights, a policy has `log_std` [gaussians] if the action has Box parts.
    """

    layout: Layout
    hidden: tuple[int, ...] = (64, 64)
    activation: str = "tanh"
    recurrent: str | None = None
    recurrent_size: int = 64
    share_encoder: bool = True
    custom: tuple[str, ...] = ()
    """Which of encoder, actor and critic are custom modules."""
    roster: tuple[str, ...] = ()
    """The agents that identities stand for. Empty if neither network sees one."""
    actor_identity: bool = False
    state_size: int = 0
    frame_stack: int = 1
    """How many frames the layout's observation holds, oldest first."""
    scales_images: bool = False
    """Whether the CNN scales pixels by their bounds, where those are not 0 and 255."""
    scales_wide_actions: bool = False
    """Whether Box actions are also scaled to real bounds that exceed a million."""

    def with_scaling(self) -> "Architecture":
        """A copy with each scaling on if it matters for these spaces. Format 1 networks have neither."""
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

    def encoder(self, name: str = "encoder") -> list[Layer]:
        """The layers whose outputs are appended to the features. A custom encoder replaces both."""
        if "encoder" in self.custom:
            return [OwnModule("encoder")]
        images = self.layout.observation.images
        return [Cnn.of(f"{name}.cnns.{index}", part.shape) for index, part in enumerate(images)]

    def layers(self, role: str, encoding: int | None = None) -> list[Layer]:
        """The actor's or critic's layers after the encoder. `encoding` is a custom encoder's width."""
        inputs, outputs, last_gain = {
            # The actor's last layer is small, so that it starts close to uniform.
            "actor": (self.actor_inputs, self.layout.action.outputs, 0.01),
            "critic": (self.features + self.state_size, 1, 1.0),
        }[role]
        if encoding is None:
            inputs += sum(layer.outputs for layer in self.encoder())
        else:
            inputs += encoding - self.layout.observation.features
        layers: list[Layer] = []
        if self.recurrent:
            layers.append(Recurrent(f"{role}_memory", inputs, self.recurrent_size, self.recurrent))
            inputs = self.recurrent_size
        if role in self.custom:
            return [*layers, OwnModule(role, inputs, outputs)]
        for index, width in enumerate(self.hidden):
            layers.append(Dense(f"{role}.{index}", inputs, width, self.activation))
            inputs = width
        return [*layers, Dense(f"{role}.{len(self.hidden)}", inputs, outputs, None, last_gain)]

    @property
    def all_layers(self) -> list[Layer]:
        second_encoder = [] if self.share_encoder else self.encoder("critic_encoder")
        return [*self.encoder(), *second_encoder, *self.layers("actor"), *self.layers("critic")]

    def first_layer_beyond(self, kinds: Collection[type]) -> Layer | None:
        """The first layer that is of none of these kinds."""
        return next((layer for layer in self.all_layers if type(layer) not in kinds), None)

    @property
    def shapes(self) -> Shapes:
        """The name and shape of each weight, except those of custom modules."""
        shapes = {name: shape for layer in self.all_layers for name, shape in layer.shapes.items()}
        gaussians = self.layout.action.gaussians
        return shapes | ({"log_std": (gaussians,)} if gaussians else {})

    @property
    def gains(self) -> dict[str, float]:
        return {name: layer.gain for layer in self.all_layers for name in layer.shapes}

    def initial_weights(self, seed: int, initial_std: float) -> dict[str, Array]:
        """Orthogonal matrices and zero biases."""
        generator, gains, weights = np.random.default_rng(seed), self.gains, {}
        with threadpool_limits(1):  # The QR factorisation's rounding depends on the thread count.
            for name, shape in self.shapes.items():
                if len(shape) > 1:
                    weights[name] = gains[name] * _orthogonal(generator, *shape)
                else:
                    weights[name] = np.full(shape, np.log(initial_std) if name == "log_std" else 0.0)
        return {name: np.ascontiguousarray(weight, np.float32) for name, weight in weights.items()}

    def first_difference(self, other: "Architecture", ignoring: Collection[str] = ()) -> str | None:
        """The name of the first field that differs, or None. Observation bounds are not compared."""
        if not self.layout.fits(other.layout):
            return "layout"
        names = [each.name for each in dataclasses.fields(self) if each.name not in ("layout", *ignoring)]
        return next((name for name in names if getattr(self, name) != getattr(other, name)), None)

    def __reduce__(self) -> Any:
        return Architecture, tuple(getattr(self, each.name) for each in dataclasses.fields(self))


def _orthogonal(generator: np.random.Generator, rows: int, columns: int) -> Array:
    q, r = np.linalg.qr(generator.standard_normal((max(rows, columns), min(rows, columns))))
    q *= np.sign(np.diag(r))
    return q if rows >= columns else q.T
