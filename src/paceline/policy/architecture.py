"""The shape of a policy's networks: all that is needed, besides weights, to build them again."""

import dataclasses
import math
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from paceline.policy.distribution import ActionDistribution
from paceline.policy.features import FeatureMap, coded_grids, grid_cells
from paceline.policy.layers import (
    Branch,
    Cnn,
    Dense,
    EntityEncoder,
    GridEncoder,
    Layer,
    OwnModule,
    Recurrent,
    Shapes,
    initial_value,
)
from paceline.spaces import Array, Layout

_WIDE_BOUND = 1e6
SCALINGS = ("scales_images", "scales_wide_actions")


@dataclass(frozen=True)
class Architecture:
    """The actor's input is its branches' outputs, the flat features, and the identity if `actor_identity`.

    The critic's has the identity if there is a roster, and then a state of `state_size` numbers: the
    global state, followed by the features of the layout's critic keys.

    Besides its layers' weights, a policy has `log_std` [num_continuous] if the action has Box parts.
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
    critic_hidden: tuple[int, ...] | None = None
    """None means the same as `hidden`."""
    layer_norm: bool = False
    grids: tuple[int, ...] = ()
    """The indices of the observation's parts that get convolutions."""

    def __post_init__(self) -> None:
        coded = coded_grids(self.layout.observation, self.grids)
        object.__setattr__(self, "layout", self.layout.with_codes(coded))

    def with_scaling(self) -> "Architecture":
        """A copy with each scaling on if it matters for these spaces. Format 1 networks have neither."""
        images, action = self.feature_map.images, self.layout.action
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

    @cached_property
    def feature_map(self) -> FeatureMap:
        return FeatureMap(self.layout.observation, self.grids, self.frame_stack)

    @property
    def features(self) -> int:
        """The width of the observation's features with the identity."""
        return self.feature_map.width + len(self.roster)

    def inputs(self, role: str) -> int:
        """How many features and numbers of the global state the actor or the critic reads."""
        if role == "critic":
            return self.features + self.state_size
        return self.features if self.actor_identity else self.feature_map.width

    def encoder(self, name: str = "encoder") -> list[Layer]:
        """The layers whose outputs are appended to the flat features. A custom encoder replaces both."""
        if "encoder" in self.custom:
            return [OwnModule("encoder")]
        images = self.feature_map.images
        return [Cnn.of(f"{name}.cnns.{index}", part.shape) for index, part in enumerate(images)]

    def branches(self, role: str) -> list[Branch]:
        """The actor's or critic's layers for each grid and list of entities, unless the encoder is custom."""
        if "encoder" in self.custom:
            return []
        blocks = [block for block in self.feature_map.blocks.values() if block.grid or block.part.capacity]
        following = next(iter(self._hidden_of(role)), 0)
        named = {f"{role}_branches.{index}": block for index, block in enumerate(blocks)}
        return [
            GridEncoder.of(name, block, following) if block.grid else EntityEncoder.of(name, block)
            for name, block in named.items()
        ]

    def _hidden_of(self, role: str) -> tuple[int, ...]:
        return self.hidden if role == "actor" or self.critic_hidden is None else self.critic_hidden

    def layers(self, role: str, encoding: int | None = None) -> list[Layer]:
        """The actor's or critic's layers after those. `encoding` is the width of the encoder's output."""
        hidden = self._hidden_of(role)
        # The actor's last layer is small, so that it starts close to uniform.
        outputs, last_gain = (self.layout.action.outputs, 0.01) if role == "actor" else (1, 1.0)
        if encoding is None:
            flat = self.feature_map.width - self.feature_map.structured
            encoding = flat + sum(layer.outputs for layer in self.encoder())
        identity_and_state = self.inputs(role) - self.feature_map.width
        inputs = sum(branch.outputs for branch in self.branches(role)) + encoding + identity_and_state
        layers: list[Layer] = []
        if self.recurrent:
            layers.append(Recurrent(f"{role}_memory", inputs, self.recurrent_size, self.recurrent))
            inputs = self.recurrent_size
        if role in self.custom:
            return [*layers, OwnModule(role, inputs, outputs)]
        for index, width in enumerate(hidden):
            layers.append(
                Dense(f"{role}.{index}", inputs, width, self.activation, normalized=self.layer_norm)
            )
            inputs = width
        return [*layers, Dense(f"{role}.{len(hidden)}", inputs, outputs, None, last_gain)]

    @cached_property
    def all_layers(self) -> list[Layer]:
        layers = self.encoder() + ([] if self.share_encoder else self.encoder("critic_encoder"))
        for role in ("actor", "critic"):
            layers += [layer for branch in self.branches(role) for layer in branch.layers]
            layers += self.layers(role)
        return layers

    @property
    def torch_only(self) -> str | None:
        """In words, a layer that only the torch backend has. None if there is none."""
        if self.custom:
            return f"your own {self.custom[0]} module"
        if not self.feature_map.images:
            return None
        if all(grid_cells(part, self.frame_stack) is not None for part in self.feature_map.images):
            return "a CNN for image observations (if they are tile maps, set grid to conv)"
        return "a CNN for image observations (flatten them in the environment to use an MLP)"

    @cached_property
    def shapes(self) -> Shapes:
        """The name and shape of each weight, except those of custom modules."""
        shapes = {name: shape for layer in self.all_layers for name, shape in layer.shapes.items()}
        num_continuous = self.layout.action.num_continuous
        return shapes | ({"log_std": (num_continuous,)} if num_continuous else {})

    @property
    def gains(self) -> dict[str, float]:
        return {name: layer.gain for layer in self.all_layers for name in layer.shapes}

    def initial_weights(self, seed: int, initial_std: float) -> dict[str, Array]:
        """Orthogonal matrices and zero biases."""
        generator, gains, weights = np.random.default_rng(seed), self.gains, {}
        with threadpool_limits(1):  # The QR factorisation's rounding depends on the thread count.
            for name, shape in self.shapes.items():
                if len(shape) > 1:
                    matrix = _orthogonal(generator, shape[0], math.prod(shape[1:]))
                    weights[name] = gains[name] * matrix.reshape(shape)
                elif name == "log_std":
                    weights[name] = np.full(shape, np.log(initial_std))
                else:
                    weights[name] = np.full(shape, initial_value(name))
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
