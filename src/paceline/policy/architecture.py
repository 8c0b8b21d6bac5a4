"""The shape of a policy, and the one place that wires its actor and its critic.

observation ─┬─► a branch for each grid and list ─┐
             └─► encoder: flat parts and CNNs ────┼─► recurrent layer ─► hidden layers ─► outputs
identity, and for a critic the state ─────────────┘

PPO's critic gives a state's value. SAC's two critics also read an action, and give its value over bins. DQN
has no critic: its actor gives each choice's value over bins, and their expectations are its logits.
"""

import dataclasses
import math
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from paceline.policy.distribution import ActionDistribution, ActionScale, action_scales
from paceline.policy.features import Block, FeatureMap, coded_grids
from paceline.policy.graph import Graph, initial_weights
from paceline.policy.layers import (
    Columns,
    Concat,
    Convolution,
    Dense,
    Embedding,
    Entities,
    Expectation,
    GridPool,
    OwnModule,
    Pixels,
    Pool,
    Recurrent,
    Shapes,
)
from paceline.spaces import Array, Layout, Part

PixelScale = tuple[tuple[float, ...], tuple[float, ...]]

# Each convolution's channels, kernel and stride, and then the width of the dense layer.
_NATURE_CNN = ((32, 8, 4), (64, 4, 2), (64, 3, 1)), 512  # Mnih et al., 2015
_SMALL_CNN = ((16, 4, 2), (32, 3, 2)), 128
_NATURE_SMALLEST_SIDE = 48
_CHANNELS_BELOW = 16
_EMBEDDING_SIZE, _GRID_CHANNELS, _GRID_OUTPUTS = 16, (16, 16), 64
_ENTITY_HIDDEN = (64, 64)


@dataclass(frozen=True)
class Architecture:
    """All that is needed, besides weights, to build a policy's networks again."""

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
    """The critic's further inputs: the global state, and then the features of the layout's critic keys."""
    frame_stack: int = 1
    """How many frames the layout's observation holds, oldest first."""
    critic_hidden: tuple[int, ...] | None = None
    """None means the same as `hidden`."""
    layer_norm: bool = False
    grids: tuple[int, ...] = ()
    """The indices of the observation's parts that get convolutions."""
    pools_grids: bool = True
    """Whether a grid's features also say what patterns it holds, wherever they lie."""
    action_scales: tuple[ActionScale, ...] = ()
    """For each column of an action, as in `ActionDistribution`. Default: by the space's bounds."""
    pixel_scales: tuple[PixelScale, ...] = ()
    """For each image, the offset and the scale of its `Pixels`. Default: by the space's bounds."""
    value_bins: int = 0
    """The number of bins of an action's value, for SAC and DQN. 0 means that a state's value is learned."""
    squashes: bool = False
    """Whether tanh keeps Box actions within their bounds."""
    critic_layers: tuple[str, bool] | None = None
    """The critics' activation and layer normalisation. None means the same as the actor's."""

    def __post_init__(self) -> None:
        coded = coded_grids(self.layout.observation, self.grids)
        object.__setattr__(self, "layout", self.layout.with_codes(coded))
        if not self.action_scales:
            object.__setattr__(self, "action_scales", action_scales(self.layout.action))
        if not self.pixel_scales:
            object.__setattr__(self, "pixel_scales", tuple(map(_pixel_scale, self.feature_map.images)))

    @property
    def has_q_actor(self) -> bool:
        """Whether the actor is DQN's."""
        return bool(self.value_bins and self.layout.action.logits)

    @property
    def has_q_critics(self) -> bool:
        """Whether the critics are SAC's."""
        return bool(self.value_bins and not self.layout.action.logits)

    @property
    def roles(self) -> dict[str, str]:
        """Each network's role, by its name. A layer that several share learns with the first of them."""
        if self.has_q_critics:
            return {"critic": "critic", "critic_2": "critic", "actor": "actor"}
        return {"actor": "actor"} if self.has_q_actor else {"actor": "actor", "critic": "critic"}

    @cached_property
    def distribution(self) -> ActionDistribution:
        return ActionDistribution(self.layout.action, self.action_scales, self.has_q_critics, self.squashes)

    @cached_property
    def feature_map(self) -> FeatureMap:
        return FeatureMap(self.layout.observation, self.grids, self.frame_stack)

    @property
    def features(self) -> int:
        """The width of the observation's features with the identity."""
        return self.feature_map.width + len(self.roster)

    @cached_property
    def memory_size(self) -> int:
        """The width of the actor's recurrent state, and of the critic's."""
        return self.graphs["actor"].rnn_state_size

    @cached_property
    def graphs(self) -> dict[str, Graph]:
        """The networks whose weights a snapshot holds."""
        return {name: self.graph(role, name) for name, role in self.roles.items()}

    @cached_property
    def shapes(self) -> Shapes:
        """The shape of each of those weights by name, apart from those of the user's modules."""
        return {name: shape for graph in self.graphs.values() for name, shape in graph.shapes.items()}

    @property
    def torch_only(self) -> str | None:
        """In words, a layer that only the torch backend has. None if there is none."""
        return f"your own {self.custom[0]} module" if self.custom else None

    @cached_property
    def shares_weights(self) -> bool:
        """Whether several of the networks have the same built-in layers."""
        return sum(len(graph.shapes) for graph in self.graphs.values()) > len(self.shapes)

    def graph(self, role: str, name: str | None = None, encoder_width: int = 0) -> Graph:
        """Build a network with the inputs and the layers of the actor, or of the critic.

        Its weights' names begin with `name`, which defaults to the role. `encoder_width` is that of the
        output of the user's encoder, which only the torch backend knows.
        """
        name, is_actor, action = name or role, role == "actor", self.layout.action
        inputs = {
            "observation": self.feature_map.width,
            "identity": len(self.roster) if self.actor_identity or not is_actor else 0,
            "state": 0 if is_actor else self.state_size,
        }
        if self.has_q_critics and not is_actor:
            inputs["action"] = action.num_continuous
        graph = Graph(name, inputs, differentiable=inputs.keys() & {"action"})
        hidden = self.hidden if is_actor or self.critic_hidden is None else self.critic_hidden
        encoder = "encoder" if name == "actor" or self.share_encoder else f"{name}_encoder"
        if "encoder" in self.custom:
            parts = [graph.add(OwnModule(encoder, encoder_width, "encoder"), "nested")]
        else:
            parts = [*self._add_branches(graph, hidden), self._add_encoder(graph, encoder)]
        x = graph.concat(f"{name}/inputs", *parts, *list(inputs)[1:])
        if self.recurrent:
            x = graph.add(
                Recurrent(f"{name}_memory", self.recurrent_size, graph.widths[x], self.recurrent), x
            )
        x = self._add_head(graph, role, x, hidden)
        graph.outputs = (x,)
        if is_actor and self.has_q_actor:
            graph.outputs = (graph.add(Expectation(f"{name}/logits", action.logits, self.value_bins), x), x)
        if name == "actor" and self.value_bins:
            graph.free_weights["log_temperature"] = 1
        elif name == "actor" and action.num_continuous:
            graph.free_weights["log_std"] = action.num_continuous
        return graph

    def initial_weights(self, seed: int, initial_std: float) -> dict[str, Array]:
        return initial_weights(self.graphs.values(), seed, initial_std)

    def first_difference(self, other: "Architecture", ignoring: Collection[str] = ()) -> str | None:
        """Return the name of the first field that differs, or None. What follows from bounds may differ."""
        if not self.layout.fits(other.layout):
            return "layout"
        ignoring = ("layout", "action_scales", "pixel_scales", *ignoring)
        names = [field.name for field in dataclasses.fields(self) if field.name not in ignoring]
        return next((name for name in names if getattr(self, name) != getattr(other, name)), None)

    def _add_head(self, graph: Graph, role: str, x: str, hidden: tuple[int, ...]) -> str:
        """Add the hidden layers and the outputs, or the user's module in their place."""
        name, outputs = graph.name, self.value_bins or 1
        if role == "actor":
            outputs = self.distribution.outputs * (self.value_bins if self.has_q_actor else 1)
        if role in self.custom:
            return graph.add(OwnModule(name, outputs, role, graph.widths[x]), x)
        activation, layer_norm = self.activation, self.layer_norm
        if role == "critic" and self.critic_layers:
            activation, layer_norm = self.critic_layers
        for index, width in enumerate(hidden):
            x = graph.add(Dense(f"{name}.{index}", width, graph.widths[x], activation, layer_norm), x)
        # A last layer that gives logits is small, so that they start close to uniform.
        gain = 0.01 if role == "actor" or self.value_bins else 1.0
        return graph.add(Dense(f"{name}.{len(hidden)}", outputs, graph.widths[x], initial_gain=gain), x)

    def _add_branches(self, graph: Graph, hidden: tuple[int, ...]) -> list[str]:
        """Add the layers for each grid and each list. Every network has its own."""
        blocks = [block for block in self.feature_map.blocks.values() if block.grid or block.part.capacity]
        outputs = []
        for index, block in enumerate(blocks):
            name = f"{graph.name}_branches.{index}"
            x = graph.add(Columns(f"{name}/input", block.count, block.first), "observation")
            if block.grid:
                outputs += _add_grid(
                    graph, name, x, block, max((_GRID_OUTPUTS, *hidden[:1])), self.pools_grids
                )
            else:
                outputs.append(_add_list(graph, name, x, block.part))
        return outputs

    def _add_encoder(self, graph: Graph, name: str) -> str:
        """Add the value `name`: the observation's flat features, and then a CNN's for each image."""
        first, width = self.feature_map.structured, self.feature_map.width - self.feature_map.structured
        if not self.feature_map.images:
            return graph.add(Columns(name, width, first), "observation")
        parts = [graph.add(Columns(f"{name}/flat", width, first), "observation")]
        for index, (part, scale) in enumerate(zip(self.feature_map.images, self.pixel_scales, strict=True)):
            parts.append(_add_cnn(graph, f"{name}.cnns.{index}", f"image{index}", part, scale))
        return graph.add(Concat(name, sum(graph.widths[part] for part in parts)), *parts)

    def __reduce__(self) -> Any:
        return Architecture, tuple(getattr(self, field.name) for field in dataclasses.fields(self))


def _add_grid(graph: Graph, name: str, x: str, block: Block, outputs: int, pools: bool) -> list[str]:
    """Add an embedding if the grid holds codes, and 3×3 convolutions.

    Returns a dense layer over all cells, which knows where a pattern lies, and their pool, which does not.
    """
    grid, names = block.grid, (f"{name}.{index}" for index in range(len(_GRID_CHANNELS) + 2))
    if block.codes:
        x = graph.add(Embedding.of(next(names), grid, _EMBEDDING_SIZE, block.codes), x)
        grid = (*grid[:2], _EMBEDDING_SIZE)
    for channels in _GRID_CHANNELS:
        convolution = Convolution.of(next(names), grid, channels, kernel=3, stride=1, padding=(1, 1))
        x, grid = graph.add(convolution, x), convolution.output_grid
    dense = graph.add(Dense(next(names), outputs, graph.widths[x], "relu"), x)
    return [dense, graph.add(GridPool.of(f"{name}/pool", grid), x)] if pools else [dense]


def _add_list(graph: Graph, name: str, source: str, part: Part) -> str:
    """Add the same dense layers for each entity, and pool their results."""
    x = graph.add(Entities(f"{name}/entities", math.prod(part.entity_shape), part.capacity), source)
    for index, width in enumerate(_ENTITY_HIDDEN):
        x = graph.add(Dense(f"{name}.{index}", width, graph.widths[x], "relu"), x)
    return graph.add(Pool(f"{name}/pool", 2 * graph.widths[x] + 1, part.capacity), x, source)


def _add_cnn(graph: Graph, name: str, image: str, part: Part, scale: PixelScale) -> str:
    """Add strided convolutions and a dense layer, in a size that suits the image."""
    size = math.prod(part.shape)
    *_, first, middle, last = 1, *part.shape
    channels_last = last < _CHANNELS_BELOW or (last < first and last != middle)
    sides = (first, middle) if channels_last else (middle, last)
    stages, outputs = _NATURE_CNN if min(sides) >= _NATURE_SMALLEST_SIDE else _SMALL_CNN
    grid: tuple[int, ...] = (*sides, size // math.prod(sides))
    planes = grid[2] // last if channels_last else grid[2]
    x = graph.add(Pixels(f"{name}/pixels", size, part.columns.start, grid, planes, *scale), image)
    for index, (channels, kernel, stride) in enumerate(stages):
        # Just enough padding that the stride skips no pixel at the edge.
        padding = tuple(math.ceil((kernel - side) % stride / 2) for side in grid[:2])
        convolution = Convolution.of(f"{name}.convolutions.{index}", grid, channels, kernel, stride, padding)
        x, grid = graph.add(convolution, x), convolution.output_grid
    return graph.add(Dense(f"{name}.dense", outputs, graph.widths[x], "relu"), x)


def _pixel_scale(part: Part) -> PixelScale:
    """Return the offset and the scale that stretch an image's bounds to 0 and 255."""
    low, high = (bound.ravel().astype(np.float32) for bound in (part.space.low, part.space.high))
    scale = np.float32(255) / np.maximum(high - low, 1)
    if np.ptp(low) == np.ptp(scale) == 0:
        low, scale = low[:1], scale[:1]
    return tuple(low.tolist()), tuple(scale.tolist())
