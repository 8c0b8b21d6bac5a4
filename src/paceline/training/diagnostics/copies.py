"""Checks on an environment's wrappers, and for interference between two copies of it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from paceline.envs import Adapter, AdapterOptions, EnvFactory, EnvInfo
from paceline.experience import Rollout, RolloutData
from paceline.sampling import Collector, CollectorConfig, PolicySet
from paceline.spaces import has_image_shape
from paceline.training.diagnostics.findings import Findings
from paceline.training.diagnostics.spaces import check_mask_keys

_STEPS = 16
_NORMALISERS = ("NormalizeObservation", "NormalizeReward", "VecNormalize")
_STATISTICS = {"obs_rms", "return_rms", "ret_rms"}


@dataclass(frozen=True)
class InspectedEnvFactory(EnvFactory):
    """Checks the wrappers of each environment that it makes."""

    findings: Findings = field(default_factory=Findings)

    def make(self, index: int = 0, count: int = 1, seed: int = 0) -> Any:
        env = super().make(index, count, seed)
        self.findings.env_was_made = True
        for layer in _layers(env):
            if type(layer).__name__ in _NORMALISERS or _STATISTICS & getattr(layer, "__dict__", {}).keys():
                self.findings.warn(
                    "normalising_wrapper",
                    f"The wrapper {type(layer).__name__} keeps statistics that are not saved, so the policy "
                    "would act differently once loaded. Remove it: Paceline normalises and saves its own.",
                )
            if _stacks_vectors(layer):
                self.findings.ruled_out |= {"image_not_uint8"}
        return env


def check_copies(env_factory: EnvFactory, env_info: EnvInfo, seed: int, findings: Findings) -> None:
    """Play one copy alone, and then with the same seed and actions beside a second."""
    with env_factory.borrow(range(2), seed) as adapter:
        alone = _play(adapter, env_info, seed, beside_another=False)
        for segment in Rollout(alone):
            parts = [part.path[-1] for part in env_info.layouts[segment.agent].observation.parts if part.path]
            masked = ["action_mask"] if segment.masks is not None else []
            check_mask_keys(
                {*parts, *masked, *(key for info in segment.infos or () for key in info)}, findings
            )

        def repeats(beside_another: bool) -> bool:
            return _trace(_play(adapter, env_info, seed, beside_another)) == _trace(alone)

        # Twice each way, so that a nondeterministic environment is not reported as interference.
        if not repeats(True) and repeats(False) and not repeats(True) and repeats(False):
            findings.warn(
                "copies_interfere",
                "One copy of the environment played differently once a second was stepped beside it. If they "
                "share a simulator, training on several learns nothing: set num_envs to 1, or give each its "
                "own. If they only share a global random generator, use self.np_random.",
            )


def _play(adapter: Adapter, env_info: EnvInfo, seed: int, beside_another: bool) -> RolloutData:
    options = AdapterOptions(infos=True, roster=env_info.roster)
    policies = PolicySet.for_playing("random", None, env_info)
    collector = Collector(adapter, CollectorConfig(policies, options, seed=seed, record_infos=True))
    collector.run(_STEPS, np.array([_STEPS, _STEPS * beside_another]))
    return collector.cut()[0]


def _trace(rollout: RolloutData) -> list[bytes]:
    """The observations and rewards of environment 0, as bytes."""
    trace = []
    for experience in rollout.experiences.values():
        own = experience.per_row("env") == 0
        trace += [experience.observations[own].tobytes(), experience.rows["reward"][own].tobytes()]
    return trace


def _stacks_vectors(layer: Any) -> bool:
    """Whether this wrapper stacks frames that are no images. Its own space can look just like one."""
    if type(layer).__name__ != "FrameStackObservation":
        return False
    frame = layer.env.observation_space.shape
    return frame is not None and not has_image_shape(frame)


def _layers(env: Any) -> Iterator[Any]:
    """The environment and everything that it wraps. For a vector environment, this follows the first copy."""
    seen = set()
    while env is not None and id(env) not in seen:
        seen.add(id(env))
        yield env
        own = getattr(env, "__dict__", {})
        inner = [own[name] for name in ("env", "aec_env", "venv", "envs") if name in own]
        env = next((each[0] if isinstance(each, list) and each else each for each in inner), None)
