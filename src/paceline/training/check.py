"""`paceline check`: sets training up, plays a few episodes at random, and collects the findings."""

import dataclasses
import math
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from gymnasium import spaces

from paceline.config import Config
from paceline.diagnostics.algorithms import algorithm_advice
from paceline.diagnostics.environment import COPIES_INTERFERE, Finding, Findings, copies_interfere
from paceline.diagnostics.probes import (
    LONGEST_EPISODE,
    ProbedEnvFactory,
    RandomRollout,
    check_standards,
    compiled_steps_per_s,
)
from paceline.envs import EnvFactory, EnvInfo, RolloutOptions
from paceline.errors import InputError
from paceline.policy import Architecture
from paceline.policy.layers import Dense
from paceline.spaces import BoundedSequence
from paceline.training.environments import Environments
from paceline.training.request import RunRequest
from paceline.training.setup import RunSetup, set_up


@dataclass
class CheckResult:
    """The outcome of a check. After an error, the fields that were not reached stay empty."""

    findings: list[Finding] = field(default_factory=list)
    algo: str | None = None
    agents: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Each agent's spaces and policy, and whether it has action masks."""
    policies: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The network of each policy that learns."""
    random_play: dict[str, Any] = field(default_factory=dict)
    steps_per_s: float | None = None
    memory_bytes: int | None = None
    """The estimated memory of training, without the environments."""
    advice: str | None = None
    """Which other algorithm would suit the task better, and why."""

    @property
    def ok(self) -> bool:
        return not any(finding.level == "error" for finding in self.findings)

    def to_dict(self) -> dict[str, Any]:
        return {"ok": self.ok} | dataclasses.asdict(self)


def check(env: Any, config: Config) -> CheckResult:
    """Check an environment. A wrong name or argument raises InputError. Other problems become findings."""
    result, findings, request = CheckResult(), Findings(), RunRequest(config, {"env": env})
    EnvFactory.configured(env, config, config.env_args)  # A file's own exception keeps its traceback.
    try:
        with closing(Environments.inspect(request, findings)) as envs:
            run = set_up(request, envs.config, envs.info)
            _describe(run, result)
            _play(envs.factory, run, result, findings)
            result.advice = algorithm_advice(run.config, envs.info, 1 / (result.steps_per_s or math.inf))
            # Training compares only copies from one factory, and lets an error from the second one pass.
            side_by_side = run.config.num_envs != 1 and not envs.info.batched
            if side_by_side and copies_interfere(envs.factory, envs.info, config.seed):
                findings.warn("copies_interfere", f"{COPIES_INTERFERE} Give each copy its own.")
            if config.eval_every:
                with envs.factory.borrow(range(1), config.seed):
                    envs.check_evaluation_opens()
    except Exception as error:
        if isinstance(error, InputError) and not findings.env_was_made:
            raise
        findings.fail(error)
    result.findings = sorted(findings.values(), key=lambda finding: finding.level)
    return result


def _describe(run: RunSetup, result: CheckResult) -> None:
    result.algo, result.memory_bytes = run.config.algo, run.memory_bytes
    for agent, layout in run.env_info.layouts.items():
        result.agents[agent] = {
            "observation_space": _brief(layout.observation.space),
            "action_space": _brief(layout.action.space),
            "policy": run.agent_policies[agent],
        }
    for name, snapshot in run.first_state.snapshots.items():
        result.policies[name] = {
            "network": f"{_layers(snapshot.architecture)}, {snapshot.architecture.activation}",
            "parameters": sum(weight.size for weight in snapshot.weights.values()),
            "backend": run.backends[name].name,
        }


def _layers(architecture: Architecture) -> str:
    parts = ["CNN"] if architecture.feature_map.images else []
    for block in architecture.feature_map.blocks.values():
        if block.grid:
            kind = "integers" if block.codes else "numbers"
            parts.append(f"convolutions on {'×'.join(map(str, block.grid))} {kind}")
        elif block.part.capacity:
            parts.append("pooled entities")
    if architecture.recurrent:
        parts.append(f"{architecture.recurrent.upper()} {architecture.recurrent_size}")
    for role in sorted(set(architecture.roles.values())):
        dense = [
            layer
            for layer in architecture.graphs[role].layers
            if isinstance(layer, Dense) and layer.name.startswith(f"{role}.")
        ]
        parts.append(f"{role} {dense[0].inputs}-{'-'.join(str(layer.outputs) for layer in dense)}")
    return ", ".join(parts)


def _brief(space: Any) -> str:
    """Return a space on one line, without a bound for every entry."""
    if isinstance(space, spaces.Dict):
        return f"Dict({', '.join(f'{key}: {_brief(each)}' for key, each in space.items())})"
    if isinstance(space, spaces.Tuple):
        return f"Tuple({', '.join(map(_brief, space))})"
    if isinstance(space, BoundedSequence):
        return f"Sequence(up to {space.max_entities} of {_brief(space.feature_space)})"
    if isinstance(space, spaces.Box) and space.low.size:
        return f"Box({space.low.min():g}, {space.high.max():g}, {space.shape}, {space.dtype})"
    return " ".join(str(space).split())


def _play(env_factory: EnvFactory, run: RunSetup, result: CheckResult, findings: Findings) -> None:
    config, env_info = run.config, run.env_info
    options = RolloutOptions(
        infos=config.cost_limit is not None,
        state=bool(env_info.state_size),
        horizon=config.horizon,
        roster=env_info.roster,
    )
    first, again = (RandomRollout(env_info, options, config.seed, findings) for _ in range(2))
    num_envs = (config.num_envs or 1) if env_factory.sized else 1
    first.play(ProbedEnvFactory(**vars(env_factory), findings=findings), num_envs)
    if env_factory.in_editor:
        again = first
        findings.warn("not_checked", "The editor's game was played once, so its seeding was not checked.")
    else:
        again.play(env_factory, num_envs, used=True)

    if env_info.compiled:
        result.steps_per_s = compiled_steps_per_s(env_factory, env_info, options, config.seed)
    else:
        result.steps_per_s = again.steps / again.seconds  # This rollout has no probes to slow it.
    result.random_play = {"steps": first.steps, "episodes": len(first.returns)}
    if first.returns:
        result.random_play |= {
            "mean_return": float(np.mean(first.returns)),
            "mean_length": float(np.mean(first.lengths)),
        }
    for agent, entry in result.agents.items():
        entry["masked"] = True in first.masked.get(agent, ())
    if any(len(seen) > 1 for seen in first.masked.values()):
        findings.warn(
            "mask_missing",
            "Some decisions come with an action mask and others without, where every action counts as legal. "
            "Give a mask at every reset and step.",
        )
    first.rewards.check(findings)
    _check_seeding(first, again, findings)
    _check_ending(first, config.horizon, env_info, findings)
    if not env_info.batched:
        check_standards(env_factory, any(True in seen for seen in first.masked.values()), findings)


def _check_seeding(first: RandomRollout, again: RandomRollout, findings: Findings) -> None:
    pairs = zip(first.digests, again.digests, strict=False)
    step = next((step for step, (one, other) in enumerate(pairs) if one != other), None)
    if step is not None:
        findings.warn(
            "seed_ignored",
            f"The same seed and actions gave different results {f'at step {step}' if step else 'at reset'}, "
            "so runs will not repeat or resume exactly. Draw all random numbers from the seed that reset() "
            "gets, and let reset() clear all state.",
        )


def _check_ending(rollout: RandomRollout, horizon: int | None, env_info: EnvInfo, findings: Findings) -> None:
    # A turn-based game's limit counts rounds.
    limit = horizon or (env_info.time_limit or 0) * len(env_info.layouts)
    suspect = not rollout.returns or rollout.steps_without_end >= LONGEST_EPISODE
    if suspect and rollout.steps_without_end > limit:
        findings.warn(
            "never_ends",
            f"An episode had not ended after {rollout.steps_without_end:,} steps. An endless episode never "
            "logs a return or resets. Truncate it in the environment, or set --horizon.",
        )
