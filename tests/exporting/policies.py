"""Spaces, and untrained policies for them, to export."""

import numpy as np
from gymnasium import spaces

from paceline.backends import BackendChoice
from paceline.policy import network_of
from paceline.policy.normalizer import Statistics
from tests.backends.batches import architecture, random_masks, random_observations, shaken

MIXED = spaces.Dict(
    gear=spaces.Discrete(3, start=-1),
    steer=spaces.Box(-0.1, 0.3, (2,), np.float64),
    tools=spaces.Tuple([spaces.MultiBinary(2), spaces.Box(0, 9, (), np.int32)]),
)
SQUASHED = spaces.Dict(
    force=spaces.Box(np.float32([2, -np.inf]), np.float32([5, np.inf])), steer=spaces.Box(-1, 1, (1,))
)
BOARD, TILES = spaces.Box(-2, 2, (3, 4, 5)), spaces.Box(-1, 3, (4, 3), np.int8)
FOES = spaces.Sequence(spaces.Box(-2, 2, (2, 3)))


def make_policy(*layout, backend="auto", modules=None, masked=False, spread=0.5, **shape):
    """An untrained policy whose weights and statistics are all far from their initial values."""
    modules, generator = modules or {}, np.random.default_rng(0)
    network = architecture(*layout, custom=tuple(modules), **shape)

    def statistics(size):
        return Statistics(9.0, generator.normal(size=size), generator.uniform(0.2, 2, size), clip=1.5)

    codec = network.layout.observation
    observed = statistics(codec.numbers)
    if codec.sequences:  # Their statistics are worked out from those of real, padded rows.
        observed = Statistics.initial(codec.numbers).merged(
            random_observations(codec, 9, generator)[:, : codec.numbers]
        )
    choice = BackendChoice(backend, "cpu", modules)
    snapshot = shaken(choice.build(network), network, spread=spread).replace(
        observation_statistics=observed,
        state_statistics=statistics(network.state_size),
        return_statistics=Statistics(9.0, np.array(40.0), np.array(25.0), np.inf),
        masked=masked,
        version=7,
    )
    return choice.policy(snapshot)


def described(policy, observation):
    """The policy's distribution of actions."""
    request, network = policy.request(observation), network_of(policy)
    return network.distribution(request.masks, *network.outputs(request))


def leaf(value, path):
    return leaf(value[path[0]], path[1:]) if path else value


def samples(space, count):
    space.seed(0)
    return [space.sample() for _ in range(count)]


def masks_for(policy, count):
    return random_masks(policy.snapshot.architecture.layout.action, count, np.random.default_rng(1))
