"""Detects agents that share a policy and need their identity as an input.

They need it if an action rewards one and penalises another, or changes their observations in different ways,
while the observations do not show which of them is acting. Random play tests both.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from paceline.config import Config
from paceline.envs import EnvFactory, EnvInfo, RolloutOptions
from paceline.rollout.collector import Collector
from paceline.rollout.experience import Experience
from paceline.rollout.policy_set import PolicySet, as_rule, reward_teams
from paceline.spaces import Array

_FEWEST_STEPS, _ROUND_STEPS, _MOST_TRANSITIONS = 32, 1024, 8192
_MOST_NUMBERS = 2**24
_BUDGET_PER_STEP = 16
_MOST_COLUMNS = 512
_BOX_BINS = 5
# In standard errors. In millions of trials, chance gives no such difference, nor two such opposite effects.
_CLEAR_DIFFERENCE, _CLEAR_EFFECT = 6.5, 4.5
# Above this fraction of a threshold, more play may still reach it.
_BORDERLINE = 0.5
_RECOGNISED = 0.98


def sharing_agents(config: Config, code: Mapping[str, Any], env_info: EnvInfo) -> list[Sequence[str]]:
    """Return the agents of each learning policy that has several."""
    if config.self_play:
        first, *others = env_info.layouts.values()
        rule = as_rule(None, env_info, "all" if all(map(first.fits, others)) else "auto")
    else:
        rule = as_rule(code.get("policy_map") or config.policy_map, env_info, config.sharing)
    given = {**config.frozen, **(code.get("policies") or {})}
    members = PolicySet.of({}, rule, env_info, complete=False).members
    return [agents for name, agents in members.items() if len(agents) > 1 and given.get(name) is None]


def probe_steps(config: Config, env_info: EnvInfo) -> int:
    """Return how many steps of random play the run can afford, or 0 if too few to show anything."""
    width = max(layout.observation.width for layout in env_info.layouts.values())
    transitions = min(_MOST_TRANSITIONS, _MOST_NUMBERS // width)
    steps = min(config.steps // _BUDGET_PER_STEP, transitions // env_info.agents_a_step)
    return steps if steps >= _FEWEST_STEPS else 0


def confusable_agents(
    env_factory: EnvFactory, env_info: EnvInfo, config: Config, groups: Collection[Sequence[str]], seed: int
) -> Sequence[str]:
    """Return the first of `groups` whose agents need their identities, or an empty sequence.

    Random play goes on, within the budget, while the answer is borderline.
    """
    policies = PolicySet.for_playing(dict.fromkeys(env_info.layouts, "random"), None, env_info)
    options = RolloutOptions(
        seed=seed,
        horizon=config.horizon,
        roster=env_info.roster,
        team_reward=config.team_reward,
        teams=reward_teams(config, env_info),
    )
    rounds: dict[str, list[_Sample]] = {agent: [] for agents in groups for agent in agents}
    budget = probe_steps(config, env_info)
    with env_factory.borrow(range(1), seed) as adapter:
        collector = Collector(adapter, policies, options)
        for played in range(0, budget, _ROUND_STEPS):
            collector.run(min(_ROUND_STEPS, budget - played))
            for agent, experience in collector.cut().experiences.items():
                if agent in rounds and experience.steps > 1:
                    rounds[agent].append(_sample(experience))
            confusion = [_confusion([_joined(rounds[a]) for a in agents if rounds[a]]) for agents in groups]
            if not _BORDERLINE < max(confusion) <= 1:
                break
    return next((agents for agents, score in zip(groups, confusion, strict=True) if score > 1), ())


class _Sample(NamedTuple):
    """One agent's transitions. Each field is [steps, n], and all but the first are centred."""

    observations: Array
    actions: Array
    """One-hot choices. A Box action appears as its value, and as a one-hot quantile bin."""
    rewards: Array
    """The reward, the sum of the later ones, and the reward's product with each number of the observation."""
    changes: Array
    """The next observation minus this one."""


def _sample(experience: Experience) -> _Sample:
    rows = experience.decision_rows
    table = experience.observations
    parts = experience.layout.observation.parts
    stride = math.ceil(sum(math.prod(part.shape) for part in parts) / _MOST_COLUMNS)
    seen = np.hstack([part.view(table).reshape(len(table), -1)[:, ::stride] for part in parts], dtype=float)

    codec = experience.layout.action
    actions = []
    for column, start, choices in zip(
        experience.actions[rows].T, codec.starts, codec.categories, strict=True
    ):
        if choices:
            actions.append(np.equal.outer(column - start, np.arange(min(choices, _MOST_COLUMNS))))
        else:
            bins = column.argsort().argsort() * _BOX_BINS // len(column)
            actions += [column[:, np.newaxis], np.equal.outer(bins, np.arange(_BOX_BINS))]

    rewards = experience.rows["reward"] * experience.is_decision
    earned = np.cumsum(rewards)
    segment_ends = experience.closing_rows[np.searchsorted(experience.closing_rows, rows)]
    own = _centred(rewards[rows, np.newaxis])
    return _Sample(
        seen[rows],
        _centred(np.hstack(actions, dtype=float)[:, :_MOST_COLUMNS]),
        _centred(np.column_stack([own, earned[segment_ends] - earned[rows], own * _centred(seen[rows])])),
        _centred(seen[rows + 1] - seen[rows]),
    )


def _joined(samples: Sequence[_Sample]) -> _Sample:
    return _Sample(*map(np.vstack, zip(*samples, strict=True)))


def _centred(values: Array) -> Array:
    return values - values.mean(axis=0)


def _covariances(actions: Array, effects: Array) -> tuple[Array, Array]:
    """Return the covariances [actions, effects], and their squared standard errors, kept above 0."""
    return actions.T @ effects / len(actions), (actions**2).T @ effects**2 / len(actions) ** 2 + 1e-24


def _confusion(samples: Sequence[_Sample]) -> float:
    """Return the largest difference in the actions' effects between two agents that look alike.

    It is scaled so that a value above 1 is significant.
    """
    rewards = [_covariances(sample.actions, sample.rewards) for sample in samples]
    pays = [covariance / np.sqrt(variance) for covariance, variance in rewards]
    changes = [_covariances(sample.actions, sample.changes) for sample in samples]
    highest = _BORDERLINE
    for one, other in combinations(range(len(samples)), 2):
        # An action pays one and costs the other, or changes their observations in different ways.
        conflict = np.minimum(abs(pays[one]), abs(pays[other]))[pays[one] * pays[other] < 0].max(initial=0)
        gap = abs(changes[one][0] - changes[other][0]) / np.sqrt(changes[one][1] + changes[other][1])
        score = max(conflict / _CLEAR_EFFECT, gap.max() / _CLEAR_DIFFERENCE)
        if score > highest and not _recognisable(samples[one].observations, samples[other].observations):
            highest = score
    return highest


def _recognisable(first: Array, second: Array) -> bool:
    """Return True if two agents' observations can be told apart.

    One number must separate them, or a linear function that is fitted to half of the rows.
    """
    if ((first.max(axis=0) < second.min(axis=0)) | (second.max(axis=0) < first.min(axis=0))).any():
        return True
    seen = _centred(np.vstack([first, second]))
    seen = np.column_stack([seen / np.where(seen.std(axis=0) > 0, seen.std(axis=0), 1), np.ones(len(seen))])
    sides = np.repeat([-1, 1], [len(first), len(second)])
    guesses = np.sign(seen[1::2] @ np.linalg.lstsq(seen[::2], sides[::2], rcond=1e-6)[0])
    return bool((guesses == sides[1::2]).mean() >= _RECOGNISED)
