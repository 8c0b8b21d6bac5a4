"""The check from start to end."""

import dataclasses
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from gymnasium import spaces

from paceline.config import Config
from paceline.envs.facts import Facts
from paceline.envs.recipe import Recipe
from paceline.envs.source import Wants
from paceline.errors import InputError
from paceline.training.check.spies import SpiedRecipe
from paceline.training.check.standards import check_standards
from paceline.training.check.trial import LONGEST_EPISODE, Trial
from paceline.training.diagnostics.copies import check_copies
from paceline.training.diagnostics.findings import Finding, Findings
from paceline.training.trainer import Trainer


@dataclass
class Checkup:
    """What could not be learned before an error is left empty."""

    findings: list[Finding] = field(default_factory=list)
    algo: str | None = None
    agents: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Each one's spaces and policy, and whether it has masks."""
    policies: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The network of each that learns."""
    random_play: dict[str, Any] = field(default_factory=dict)
    steps_per_s: float | None = None
    memory_bytes: int | None = None
    """What training is estimated to take, without the environments' own."""

    @property
    def ok(self) -> bool:
        return not any(finding.level == "error" for finding in self.findings)

    def to_dict(self) -> dict[str, Any]:
        return {"ok": self.ok} | dataclasses.asdict(self)


def check(env: Any, config: Config) -> Checkup:
    """A wrong name or argument raises InputError. All that the environment does wrong is a finding."""
    recipe = Recipe.of(env, config.env_args, config.vector, config.frame_stack)
    checkup, findings, made = Checkup(), Findings(), False
    try:
        recipe.make().close()
        made = True
        trainer = Trainer._dry_run(env, config)
        recipe = trainer._recipe
        _describe(trainer, checkup)
        findings.update(trainer._findings)
        _play(recipe, trainer, checkup, findings)
        if trainer.config.num_envs != 1 and not trainer._batched:
            check_copies(recipe, trainer._facts, config.seed, findings)
        if config.eval_every:
            with closing(recipe.open(range(1), config.seed)):
                trainer._check_evaluation_opens()
    except Exception as error:
        if isinstance(error, InputError) and not made:
            raise
        findings.fail(error)
    checkup.findings = sorted(findings.values(), key=lambda finding: finding.level)
    return checkup


def _describe(trainer: Trainer, checkup: Checkup) -> None:
    checkup.algo, checkup.memory_bytes = trainer.config.algo, trainer._memory_bytes
    for agent, layout in trainer._facts.layouts.items():
        checkup.agents[agent] = {
            "observation_space": _brief(layout.observation.space),
            "action_space": _brief(layout.action.space),
            "policy": trainer._lineup.seats[agent],
        }
    for name, snapshot in trainer._core.snapshots.items():
        architecture = snapshot.architecture
        if architecture.beyond_mlp:
            stages = ["CNN"] if architecture.layout.observation.images else []
            stages += (
                [f"{architecture.recurrent.upper()} {architecture.recurrent_size}"]
                if architecture.recurrent
                else []
            )
            network = ", ".join([*stages, f"MLP {'-'.join(map(str, architecture.hidden))}"])
        else:
            sizes = architecture.mlp_sizes()
            network = ", ".join(f"{role} {'-'.join(map(str, each))}" for role, each in sizes.items())
        checkup.policies[name] = {
            "network": f"{network}, {architecture.activation}",
            "parameters": sum(weight.size for weight in snapshot.weights.values()),
            "backend": trainer._core.backends[name].name,
        }


def _brief(space: Any) -> str:
    """A space on one line, without a bound for every entry."""
    if isinstance(space, spaces.Dict):
        return f"Dict({', '.join(f'{key}: {_brief(each)}' for key, each in space.items())})"
    if isinstance(space, spaces.Tuple):
        return f"Tuple({', '.join(map(_brief, space))})"
    if isinstance(space, spaces.Box) and space.low.size:
        return f"Box({space.low.min():g}, {space.high.max():g}, {space.shape}, {space.dtype})"
    return " ".join(str(space).split())


def _play(recipe: Recipe, trainer: Trainer, checkup: Checkup, findings: Findings) -> None:
    config, facts = trainer.config, trainer._facts
    wants = Wants(state=bool(facts.state_size), horizon=config.horizon, roster=facts.roster)
    first, again = (Trial(facts, wants, config.seed, findings) for _ in range(2))
    num_envs = (config.num_envs or 1) if recipe.sized else 1
    first.play(SpiedRecipe(**vars(recipe), findings=findings), num_envs)
    again.play(recipe, num_envs, used=True)

    checkup.steps_per_s = again.steps / again.seconds  # No spy has slowed this one.
    checkup.random_play = {"steps": first.steps, "episodes": len(first.returns)}
    if first.returns:
        checkup.random_play |= {
            "mean_return": float(np.mean(first.returns)),
            "mean_length": float(np.mean(first.lengths)),
        }
    for agent, entry in checkup.agents.items():
        entry["masked"] = True in first.masked.get(agent, ())
    if any(len(seen) > 1 for seen in first.masked.values()):
        findings.warn(
            "mask_missing",
            "Some decisions come with an action mask and others without, where every action counts as legal. "
            "Give a mask at every reset and step.",
        )
    first.rewards.check(findings)
    _check_seeding(first, again, findings)
    _check_ending(first, config.horizon, facts, findings)
    check_standards(recipe, any(True in seen for seen in first.masked.values()), findings)


def _check_seeding(first: Trial, again: Trial, findings: Findings) -> None:
    pairs = zip(first.digests, again.digests, strict=False)
    step = next((step for step, (one, other) in enumerate(pairs) if one != other), None)
    if step is not None:
        findings.warn(
            "seed_ignored",
            f"The same seed and actions gave different results {f'at step {step}' if step else 'at reset'}, "
            "so runs will not repeat or resume exactly. Draw all random numbers from the seed that reset() "
            "gets, and let reset() clear all state.",
        )


def _check_ending(trial: Trial, horizon: int | None, facts: Facts, findings: Findings) -> None:
    # A turn-based game's limit counts rounds.
    limit = horizon or (facts.time_limit or 0) * len(facts.layouts)
    suspect = not trial.returns or trial.steps_without_end >= LONGEST_EPISODE
    if suspect and trial.steps_without_end > limit:
        findings.warn(
            "never_ends",
            f"An episode had not ended after {trial.steps_without_end:,} steps. One that never ends gives no "
            "return to log and no fresh start. Truncate it in the environment, or set --horizon.",
        )
