"""Checks before training, and their findings: spaces, wrappers, budget, and interference between copies."""

import random
import sys
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from paceline.config import Config
from paceline.config.defaults import batch_shape
from paceline.config.settings import is_off_policy
from paceline.diagnostics.health import few_updates
from paceline.envs import Adapter, EnvFactory, EnvInfo, RolloutOptions
from paceline.envs.introspection import layers_of
from paceline.envs.leases import close_all
from paceline.envs.wrappers import running_normalizer
from paceline.errors import InputError, PacelineError, logger
from paceline.rollout.collector import Collector
from paceline.rollout.policy_set import PolicySet
from paceline.spaces import Part, field_name, has_image_shape, has_real_bounds

_PACKAGE = Path(__file__).parents[1]

_TRACE_STEPS = 16
COPIES_INTERFERE = (
    "One copy of the environment played differently once a second was stepped beside it, as if they shared "
    "a simulator or a random generator."
)


@dataclass(frozen=True)
class Finding:
    level: str
    """An "error" would stop training. With a "warning" it would run, but worse than it could."""
    kind: str
    message: str


class Findings(dict[str, Finding]):
    """What the checks have found: the first finding of each kind."""

    ruled_out: frozenset[str] = frozenset()
    """The kinds of warning that an earlier check has shown to be false."""
    env_was_made = False
    """True once an environment was made. An error before that is about its name or its arguments."""

    def warn(self, kind: str, message: str) -> None:
        if kind not in self.ruled_out:
            self.setdefault(kind, Finding("warning", kind, message))

    def log(self) -> None:
        for finding in self.values():
            logger.warning(finding.message)

    def fail(self, error: Exception) -> None:
        kind = "unusable" if isinstance(error, PacelineError) else "exception"
        self.setdefault(
            kind, Finding("error", kind, " ".join([described(error), *getattr(error, "__notes__", ())]))
        )


def described(error: BaseException) -> str:
    """Return an error as a sentence. One that is not Paceline's says where the user's code raised it."""
    if isinstance(error, PacelineError):
        return str(error)
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [entry for entry in frames if _PACKAGE not in Path(entry.filename).parents]
    own = [entry for entry in theirs if "site-packages" not in entry.filename]
    frame = (own or theirs or frames)[-1]
    where = f"{frame.name}() raised {error!r} at {frame.filename}:{frame.lineno}"
    return f"{where}." if str(error) else f"{where}: {frame.line}"


def check_spaces(env_info: EnvInfo, config: Config, findings: Findings) -> None:
    """Warn of unbounded actions, images that are not uint8, and observations that get clipped."""
    for agent, layout in env_info.layouts.items():
        whose = f" of {agent!r}" if env_info.multi_agent else ""
        for part in layout.action.parts:
            if part.is_box and not has_real_bounds(part.space).all():
                findings.warn(
                    "unbounded_action",
                    f"{field_name('action', part.path)}{whose} is unbounded, so the policy starts out near "
                    "±1 and nothing is clipped. Give the Box the bounds that make sense.",
                )
        for part in layout.observation.parts:
            if part.capacity or (part.is_box and not part.image):
                _check_observation(part, field_name("observation", part.path) + whose, config, findings)


def _check_observation(part: Part, name: str, config: Config, findings: Findings) -> None:
    space = part.space.feature_space if part.capacity else part.space
    frame = part.shape[1:] if config.frame_stack > 1 else part.shape
    # A table of features may be as large as a picture, but has other bounds.
    has_pixels = len(frame) > 2 or ((space.low == 0) & np.isin(space.high, (1, 255))).all()
    if has_image_shape(frame) and has_pixels and config.grid != "conv":
        findings.warn(
            "image_not_uint8",
            f"{name} has the shape of an image, {frame}, but the dtype {space.dtype}, so it is flattened "
            "into an MLP. If it is an image, make it uint8 to get a CNN. If it is a map, set grid to conv.",
        )
    beyond = np.maximum(abs(space.low.astype(float)), abs(space.high.astype(float))) > config.observation_clip
    is_clipped = "observation_clip" in config.overrides and not config.normalize_observations
    if is_clipped and (beyond & has_real_bounds(space)).any():
        findings.warn(
            "observation_clipped",
            f"{name} is not normalised, and is clipped to ±{config.observation_clip:g} although its bounds "
            "are wider. Raise observation_clip.",
        )


@dataclass(frozen=True)
class InspectedEnvFactory(EnvFactory):
    """A factory that checks the wrappers of each environment that it makes."""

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
    """Return True if one copy plays differently beside a second, with the same seed and actions."""
    with env_factory.borrow(range(2), seed) as adapter:
        alone = _trace(adapter, env_info, seed, beside_another=False)

        def repeats(beside_another: bool) -> bool:
            return _trace(adapter, env_info, seed, beside_another) == alone

        # Twice each way, so that a nondeterministic environment is not reported as interference.
        return not repeats(True) and repeats(False) and not repeats(True) and repeats(False)


def _trace(adapter: Adapter, env_info: EnvInfo, seed: int, beside_another: bool) -> list[bytes]:
    """Play a few random steps, and return the observations and rewards of environment 0 as bytes."""
    policies = PolicySet.for_playing("random", None, env_info)
    collector = Collector(adapter, policies, RolloutOptions(seed=seed, roster=env_info.roster))
    first, second = np.eye(2, dtype=np.int64)
    for _ in range(_TRACE_STEPS):
        collector.run(first, 2 * first)
        if beside_another:
            with _global_generators_kept():
                collector.run(second, 2 * second)
    trace = []
    for experience in collector.cut().experiences.values():
        own = experience.per_row("env") == 0
        trace += [experience.observations[own].tobytes(), experience.rows["reward"][own].tobytes()]
    return trace


@contextmanager
def _global_generators_kept() -> Iterator[None]:
    """Restore the global random generators after the block.

    Copies that only share such a generator each still play a valid episode, so that is no interference.
    """
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        if torch := sys.modules.get("torch"):
            stack.callback(torch.set_rng_state, torch.get_rng_state())
        yield


def _stacks_vectors(layer: Any) -> bool:
    """Return True if this wrapper stacks frames that are not images. Its space can look like one."""
    if type(layer).__name__ != "FrameStackObservation":
        return False
    frame = layer.env.observation_space.shape
    return frame is not None and not has_image_shape(frame)


def check_budget(config: Config, findings: Findings) -> None:
    """Warn if the run would end after too few updates."""
    if not is_off_policy(config) and (message := few_updates(*batch_shape(config), config.steps)):
        findings.warn("few_updates", message)
