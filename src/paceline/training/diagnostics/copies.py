"""Checks on an environment's wrappers, and for interference between two copies of it."""

import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from paceline.envs import Adapter, AdapterOptions, EnvFactory, EnvInfo
from paceline.envs.spares import close_all
from paceline.envs.values import layers_of
from paceline.envs.wrappers import running_normalizer
from paceline.errors import InputError
from paceline.sampling import Collector, CollectorConfig, PolicySet
from paceline.spaces import has_image_shape
from paceline.training.diagnostics.findings import Findings

_STEPS = 16
COPIES_INTERFERE = (
    "One copy of the environment played differently once a second was stepped beside it, as if they shared "
    "a simulator or a random generator."
)


@dataclass(frozen=True)
class InspectedEnvFactory(EnvFactory):
    """Checks the wrappers of each environment that it makes."""

    findings: Findings = field(default_factory=Findings)

    def make(self, index: int = 0, count: int = 1, seed: int = 0) -> Any:
        env = super().make(index, count, seed)
        self.findings.env_was_made = True
        if name := running_normalizer(env):
            problem = (
                f"The wrapper {name} keeps statistics that are not saved, so the policy would act or score "
                "differently once loaded. Remove it, since Paceline normalises and saves its own, or freeze "
                "it with update_running_mean = False."
            )
            if not self.resumed:
                close_all([env])
                raise InputError(problem)
            self.findings.warn("normalising_wrapper", problem)
        if any(map(_stacks_vectors, layers_of(env))):
            self.findings.ruled_out |= {"image_not_uint8"}
        return env


def copies_interfere(env_factory: EnvFactory, env_info: EnvInfo, seed: int) -> bool:
    """Whether one copy plays differently beside a second than alone, with the same seed and actions."""
    with env_factory.borrow(range(2), seed) as adapter:
        alone = _trace(adapter, env_info, seed, beside_another=False)

        def repeats(beside_another: bool) -> bool:
            return _trace(adapter, env_info, seed, beside_another) == alone

        # Twice each way, so that a nondeterministic environment is not reported as interference.
        return not repeats(True) and repeats(False) and not repeats(True) and repeats(False)


def _trace(adapter: Adapter, env_info: EnvInfo, seed: int, beside_another: bool) -> list[bytes]:
    """The observations and rewards of environment 0 in some steps of random play, as bytes."""
    policies = PolicySet.for_playing("random", None, env_info)
    collector = Collector(
        adapter, CollectorConfig(policies, AdapterOptions(roster=env_info.roster), seed=seed)
    )
    first, second = np.eye(2, dtype=np.int64)
    for _ in range(_STEPS):
        collector.run(first, 2 * first)
        if beside_another:
            with _global_generators_kept():
                collector.run(second, 2 * second)
    trace = []
    for experience in collector.cut()[0].experiences.values():
        own = experience.per_row("env") == 0
        trace += [experience.observations[own].tobytes(), experience.rows["reward"][own].tobytes()]
    return trace


@contextmanager
def _global_generators_kept() -> Iterator[None]:
    """Copies that only draw from the same global generator each still play a valid episode."""
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        if torch := sys.modules.get("torch"):
            stack.callback(torch.set_rng_state, torch.get_rng_state())
        yield


def _stacks_vectors(layer: Any) -> bool:
    """Whether this wrapper stacks frames that are no images. Its own space can look just like one."""
    if type(layer).__name__ != "FrameStackObservation":
        return False
    frame = layer.env.observation_space.shape
    return frame is not None and not has_image_shape(frame)
