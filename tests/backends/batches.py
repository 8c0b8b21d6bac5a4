"""Random batches that a network has acted on step by step, and updates on them."""

from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from gymnasium import spaces
from hypothesis import assume

from paceline.algorithms import ppo
from paceline.algorithms.ppo import TARGETS
from paceline.backends.torch.layers import DenseLayer
from paceline.config import Config
from paceline.config.defaults import resolve
from paceline.envs.steps import NONE
from paceline.policy import choose_grids
from paceline.policy.actor import Request
from paceline.policy.architecture import Architecture
from paceline.policy.backend import Chunks
from paceline.policy.snapshot import Snapshot, initial_snapshot
from paceline.rollout.experience import Experience
from paceline.rollout.tables import ROW, SEGMENT
from paceline.spaces import Layout

VECTOR = spaces.Box(-3, 3, (5,))
CHOICE = spaces.Discrete(3)
SETTINGS = resolve(Config(entropy_coef=0.01, max_grad_norm=0))
BOTH = ("actor", "critic")


def image(*shape):
    return spaces.Box(0, 255, shape, np.uint8)


def architecture(observation=VECTOR, action=CHOICE, grid="flat", **settings):
    layout = Layout.of(observation, action)
    grids = choose_grids(layout.observation, grid, settings.get("frame_stack", 1))
    return Architecture(layout, grids=grids, **{"hidden": (8,), "recurrent_size": 6} | settings)


def shaken(backend, shape, seed=0, spread=0.1):
    """A snapshot away from the initial weights, where no bias is zero and no policy uniform."""
    generator = np.random.default_rng(seed)
    weights = backend.initial_weights(seed, 0.6)
    for weight in weights.values():
        if weight.dtype == np.float32:
            fan_in = np.prod(weight.shape[1:])
            weight += spread * min(1, 4 / np.sqrt(fan_in)) * generator.standard_normal(weight.shape)
    return initial_snapshot(shape, weights)


def request(observations, masks, memory=None, identities=None, seed=0, deterministic=False):
    rows = len(observations)
    return Request(
        observations,
        masks,
        np.zeros((rows, 0), np.float32) if memory is None else memory,
        np.random.default_rng(seed).integers(2**64, size=rows, dtype=np.uint64),
        np.full(rows, deterministic),
        np.zeros(rows, np.int64) if identities is None else identities,
    )


def in_sixteenths(values):
    """Products of a few such numbers have exact sums, in whatever order they are added."""
    return np.round(16 * values) / 16


def random_observations(codec, count, generator):
    rows = np.zeros((count, codec.width), np.float32)
    choices = codec.starts + generator.integers(np.maximum(codec.categories, 1), size=(count, codec.numbers))
    rows[:, : codec.numbers] = np.where(codec.categories, choices, generator.standard_normal(choices.shape))
    for part in codec.images:
        part.view(rows)[...] = generator.integers(256, size=(count, *part.shape))
    for part in codec.parts:
        if part.is_box and not part.image and part.space.dtype.kind != "f":
            low, high = (bound.astype(np.int64) for bound in (part.space.low, part.space.high))
            part.view(rows)[...] = generator.integers(low, high + 1, (count, *part.shape))
        elif part.is_box and not part.image and len(part.shape) > 1:
            part.view(rows)[...] = in_sixteenths(part.view(rows))
    for part in codec.sequences:
        entities, present = part.entities(rows)
        present[:] = np.arange(part.capacity) < generator.integers(part.capacity + 1, size=(count, 1))
        entities[:] = in_sixteenths(entities)
        entities[present == 0] = 0
    return rows


def random_masks(codec, count, generator):
    """Masks that leave each part at least one choice."""
    masks, first = generator.random((count, codec.logits)) < 0.6, 0
    for size in codec.categories[codec.categories > 0]:
        masks[np.arange(count), first + generator.integers(size, size=count)] = True
        first += size
    return masks


@dataclass
class Batch:
    snapshot: Snapshot
    experience: Experience
    chunks: Chunks
    targets: np.ndarray
    """`prediction` and `proximal_log_prob` are what the network gave step by step."""
    first_memory: np.ndarray
    """The critic's state going into each segment."""
    critic_memory: np.ndarray
    """Its state going into each row."""

    def begin(self, backend, optimizers=None):
        update = backend.begin(self.snapshot, optimizers or {}, self.experience)
        update.predict("critic", self.first_memory)
        return update

    def objective(self, settings=SETTINGS, networks=BOTH):
        return ppo.objective(networks, self.targets, settings)

    def train(self, backend, objective=None, minibatches=1, learning_rate=1e-3, optimizers=None):
        """One epoch's sums, all weights, and the optimisers' states."""
        update, count = self.begin(backend, optimizers), len(self.chunks.firsts)
        limits = np.linspace(0, count, min(minibatches, count) + 1).astype(np.int64)
        order = np.random.default_rng(0).permutation(count)
        sums = update.train(objective or self.objective(), self.chunks, order, limits, learning_rate)
        (actor, of_actor), (critic, of_critic) = map(update.finish, BOTH)
        return sums, actor | critic, {"actor": of_actor, "critic": of_critic}


def play(network, lengths=(7, 1, 12, 4), masked=True, chunk_length=5, seed=0):
    """Segments of these lengths, which go on from random recurrent states."""
    shape, generator = network.snapshot.architecture, np.random.default_rng(seed)
    layout, lengths = shape.layout, np.array(lengths)
    segments = np.zeros(len(lengths), SEGMENT)
    segments["length"], segments["offset"] = lengths, np.cumsum(lengths + 1) - lengths - 1
    segments["identity"] = generator.integers(len(shape.roster) or 1, size=len(lengths))
    count = (lengths + 1).sum()
    rows, targets = np.zeros(count, ROW), np.zeros(count, TARGETS)
    rows["state"], rows["rnn_state"] = generator.permutation(count), NONE
    experience = Experience(
        layout,
        random_observations(layout.observation, count, generator),
        random_masks(layout.action, count, generator) | (not masked),
        np.zeros((count, layout.action.width), np.float32),
        rows,
        segments,
        np.array(["agent"] * len(lengths), object),
        generator.standard_normal((count, shape.state_size), np.float32),
        np.zeros((count, shape.memory_size), np.float32),
    )
    actor, critic = generator.uniform(-1, 1, (2, len(lengths), shape.memory_size)).astype(np.float32)
    first_memory, critic_memory = critic.copy(), np.zeros_like(experience.rnn_states)
    for step in range(lengths.max() + 1):
        running = lengths >= step
        now = segments["offset"][running] + step
        experience.rnn_states[now], critic_memory[now] = actor[running], critic[running]
        identities = segments["identity"][running].astype(np.int64)
        asked = request(experience.observations[now], experience.masks[now], actor[running], identities, step)
        response = network.decide(asked)
        experience.actions[now], rows["log_prob"][now] = response.actions, response.log_probs
        asked.memory = critic[running]
        targets["prediction"][now], memory = network.predictions(asked, experience.states[rows["state"][now]])
        rows["step"][now] = step
        if shape.memory_size:
            actor[running], critic[running] = response.memory, memory

    decisions = experience.decision_rows
    firsts = decisions[rows["step"][decisions] % (chunk_length if shape.memory_size else 1) == 0]
    rows["rnn_state"][firsts] = firsts
    chunks = Chunks(firsts, np.diff(np.searchsorted(decisions, np.append(firsts, count))))
    targets["proximal_log_prob"] = rows["log_prob"]
    targets["advantage"], targets["returns"] = generator.standard_normal((2, count))
    targets["policy_weight"][decisions] = targets["value_weight"][decisions] = 1
    return Batch(network.snapshot, experience, chunks, targets, first_memory, critic_memory)


@contextmanager
def away_from_kinks():
    """Rejects a generated case in which a dense layer on torch gives a result within rounding of 0.

    A ReLU there could be on at one backend and off at the other, and both gradients would be right.
    """

    def check(module, inputs, _):
        if isinstance(module, DenseLayer) and module._activate is torch.relu:
            values = torch.nn.functional.linear(inputs[0], module.weight, module.bias)
            values = values if module.norm is None else module.norm(values)
            assume(not ((values != 0) & (values.abs() < 3e-6)).any())

    with torch.nn.modules.module.register_module_forward_hook(check):
        yield


def gradients(optimizers):
    """After one step from nothing, Adam's first moment is a tenth of the gradient."""
    moments = {name: moment for state in optimizers.values() for name, moment in state.items()}
    return {name[5:]: 10 * moment for name, moment in moments.items() if name.startswith("mean.")}


def assert_close(found, expected, tolerance=1e-4):
    """Named arrays agree, relative to the largest entry of each."""
    assert found.keys() == expected.keys()
    for name, array in expected.items():
        scale = np.abs(array).max(initial=0)
        np.testing.assert_allclose(found[name], array, rtol=0, atol=tolerance * scale + 1e-6, err_msg=name)
