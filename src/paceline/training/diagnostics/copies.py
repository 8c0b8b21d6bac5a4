"""Faults that show in the environment's copies: in their wrappers, and when two are played side by side."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from paceline.envs.facts import Facts
from paceline.envs.recipe import Recipe
from paceline.envs.source import Source, Wants
from paceline.experience.rollout import Rollout
from paceline.sampling.cast import Cast
from paceline.sampling.collector import Collector
from paceline.training.diagnostics.findings import Findings
from paceline.training.diagnostics.spaces import check_mask_keys

_STEPS = 16
_NORMALISERS = ("NormalizeObservation", "NormalizeReward", "VecNormalize")
_STATISTICS = {"obs_rms", "return_rms", "ret_rms"}


@dataclass(frozen=True)
class InspectedRecipe(Recipe):
    """Looks at the wrappers of each environment that it makes."""

    findings: Findings = field(default_factory=Findings)

    def make(self, index: int = 0, count: int = 1, seed: int = 0) -> Any:
        env = super().make(index, count, seed)
        for layer in _layers(env):
            if type(layer).__name__ in _NORMALISERS or _STATISTICS & getattr(layer, "__dict__", {}).keys():
                self.findings.warn(
                    "normalising_wrapper",
                    f"The wrapper {type(layer).__name__} keeps statistics that are not saved, so the policy "
                    "would act differently once loaded. Remove it: Paceline normalises and saves its own.",
                )
        return env


def check_copies(recipe: Recipe, facts: Facts, seed: int, findings: Findings) -> None:
    """Play one copy alone, and then with the same seed and actions beside a second."""
    with closing(recipe.open(range(2), seed)) as source:
        alone = _play(source, facts, seed, beside_another=False)
        for segment in alone:
            parts = [part.path[-1] for part in facts.layouts[segment.agent].observation.parts if part.path]
            masked = ["action_mask"] if segment.masks is not None else []
            check_mask_keys(
                {*parts, *masked, *(key for info in segment.infos or () for key in info)}, findings
            )

        def repeats(beside_another: bool) -> bool:
            return _story(_play(source, facts, seed, beside_another)) == _story(alone)

        # Twice each way, so that an environment that merely does not repeat is not taken for this.
        if not repeats(True) and repeats(False) and not repeats(True) and repeats(False):
            findings.warn(
                "copies_interfere",
                "One copy of the environment played differently once a second was stepped beside it. If they "
                "share a simulator, training on several learns nothing: set num_envs to 1, or give each its "
                "own. If they only share a global random generator, use self.np_random.",
            )


def _play(source: Source, facts: Facts, seed: int, beside_another: bool) -> Rollout:
    cast = Cast("random", None, facts)
    wants = Wants(infos=True, roster=facts.roster)
    collector = Collector(source, cast.plan(wants=wants, seed=seed, record_infos=True))
    collector.actors = cast.actors
    collector.run(_STEPS, np.array([_STEPS, _STEPS * beside_another]))
    return collector.cut()[0]


def _story(rollout: Rollout) -> list[bytes]:
    """All that environment 0 observed and paid."""
    story = []
    for experience in rollout._experiences.values():
        own = experience.per_row("env") == 0
        story += [experience.observations[own].tobytes(), experience.rows["reward"][own].tobytes()]
    return story


def _layers(env: Any) -> Iterator[Any]:
    """The environment and all that it wraps, with the first of a vector's."""
    seen = set()
    while env is not None and id(env) not in seen:
        seen.add(id(env))
        yield env
        own = getattr(env, "__dict__", {})
        inner = [own[name] for name in ("env", "aec_env", "venv", "envs") if name in own]
        env = next((each[0] if isinstance(each, list) and each else each for each in inner), None)
