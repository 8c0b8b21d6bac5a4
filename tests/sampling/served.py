"""Policies and requests for the inference server's tests."""

import dataclasses
import threading

import numpy as np
from gymnasium import spaces

from paceline.backends import BackendChoice
from paceline.policy.actor import Request
from paceline.policy.architecture import Architecture
from paceline.policy.backend import Network
from paceline.policy.policy import Policy
from paceline.policy.snapshot import initial_snapshot
from paceline.spaces import Layout

PATIENCE = 60
LAYOUT = Layout.of(spaces.Box(-5, 5, (3,)), spaces.Tuple([spaces.Discrete(4), spaces.Box(-2, 2, (2,))]))


def make_policy(version=0, layout=LAYOUT, hidden=(8,), **architecture):
    """Each version has its own weights, large enough for every observation to have its own answer."""
    architecture = Architecture(layout, hidden, **architecture)
    generator = np.random.default_rng(version)
    weights = {name: generator.normal(size=shape).astype("f4") for name, shape in architecture.shapes.items()}
    return BackendChoice().policy(initial_snapshot(architecture, weights).replace(version=version))


def make_request(seed, rows=1, memory_size=0):
    generator = np.random.default_rng(seed)
    masks = generator.random((rows, 4)) < 0.5
    masks[:, seed % 4] = True
    return Request(
        observations=generator.normal(size=(rows, 3)).astype("f4"),
        masks=masks,
        memory=generator.normal(size=(rows, memory_size)).astype("f4"),
        keys=generator.integers(2**63, size=rows, dtype="u8"),
        deterministic=generator.random(rows) < 0.5,
        identities=np.zeros(rows, "i8"),
    )


def assert_same(found, expected):
    assert type(found) is type(expected)
    np.testing.assert_equal(dataclasses.asdict(found), dataclasses.asdict(expected))


class Wired(Network):
    """A recurrent network that adds one to its memory, and that a test can hold up or break."""

    def __init__(self):
        self._inner = make_policy()._network
        architecture = dataclasses.replace(
            self._inner.snapshot.architecture, recurrent="gru", recurrent_size=2
        )
        super().__init__(self._inner.snapshot.replace(architecture=architecture), self._inner.backend)
        self.entered, self.proceed = threading.Event(), threading.Event()
        self.proceed.set()
        self.error = None
        self.threads = []
        self.policy = Policy(self)

    def outputs(self, request):
        self.threads.append(threading.current_thread())
        self.entered.set()
        assert self.proceed.wait(PATIENCE)
        if self.error:
            raise self.error
        return self._inner.outputs(request)[0], request.memory + 1

    def critic_outputs(self, request, states):
        raise NotImplementedError
