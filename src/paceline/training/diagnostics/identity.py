"""Whether agents that share a policy must be told who they are.

They must if an action pays one and costs another, or changes other parts of what they see, while their
observations do not show which of them is acting. Random play gives both answers.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from paceline.config import Config
from paceline.envs import AdapterOptions, EnvFactory, EnvInfo
from paceline.experience import Experience
from paceline.learning import reward_teams
from paceline.sampling import Collector, CollectorConfig, PolicySet, as_rule
from paceline.spaces import Array

_FEWEST_STEPS, _MOST_STEPS, _MOST_TRANSITIONS = 32, 1024, 8192
_MOST_NUMBERS = 2**24
_BUDGET_PER_STEP = 16
_MOST_COLUMNS = 512
_BOX_BINS = 5
# In standard errors. Chance does not reach one of the first, or two of the second, in millions of trials.
_CLEAR_DIFFERENCE, _CLEAR_EFFECT = 6.5, 4.5
_RECOGNISED = 0.98


def sharing_agents(config: Config, code: Mapping[str, Any], env_info: EnvInfo) -> list[Sequence[str]]:
    """The agents of each learning policy that has several."""
    if config.self_play:
        first, *others = env_info.layouts.values()
        rule = as_rule(None, env_info, "all" if all(map(first.fits, others)) else "auto")
    else:
        rule = as_rule(code.get("policy_map") or config.policy_map, env_info, config.sharing)
    given = {**config.frozen, **(code.get("policies") or {})}
    members = PolicySet.of({}, rule, env_info, complete=False).members
    return [agents for name, agents in members.items() if len(agents) > 1 and given.get(name) is None]


def probe_steps(config: Config, env_info: EnvInfo) -> int:
    """How many steps of random play the run can afford, or 0 if they would be too few to show anything."""
    width = max(layout.observation.width for layout in env_info.layouts.values())
    transitions = min(_MOST_TRANSITIONS, _MOST_NUMBERS // width)
    steps = min(config.steps // _BUDGET_PER_STEP, _MOST_STEPS, transitions // env_info.agents_a_step)
    return steps if steps >= _FEWEST_STEPS else 0


def confusable_agents(
    env_factory: EnvFactory, env_info: EnvInfo, config: Config, groups: Collection[Sequence[str]]
) -> Sequence[str]:
    """The first of `groups` whose agents need their identities, or none."""
    policies = PolicySet.for_playing(dict.fromkeys(env_info.layouts, "random"), None, env_info)
    options = AdapterOptions(horizon=config.horizon, roster=env_info.roster)
    teams = reward_teams(config, env_info)
    playing = CollectorConfig(
        policies, options, seed=config.seed, team_reward=config.team_reward, teams=teams
    )
    with env_factory.borrow(range(1), config.seed) as adapter:
        collector = Collector(adapter, playing)
        collector.run(probe_steps(config, env_info))
        played = collector.cut()[0].experiences
    for agents in groups:
        samples = [_sample(played[agent]) for agent in agents if played[agent].steps > 1]
        differ = len(samples) > 1 and (_rewards_conflict(samples) or _changes_differ(samples))
        if differ and not _recognisable([each.observations for each in samples]):
            return agents
    return ()


class _Sample(NamedTuple):
    """One agent's transitions. Each field is [steps, n], and all but the first are centred."""

    observations: Array
    actions: Array
    """One-hot. A Box number comes as it is, and as one of a few ranges."""
    rewards: Array
    """The reward, the sum of the later ones, and the reward's product with each number of the observation."""
    changes: Array
    """From the observation to the next."""


def _sample(experience: Experience) -> _Sample:
    rows, table = experience.decision_rows, experience.observations
    parts = experience.layout.observation.parts
    stride = math.ceil(sum(math.prod(part.shape) for part in parts) / _MOST_COLUMNS)
    seen = np.hstack([part.view(table).reshape(len(table), -1)[:, ::stride] for part in parts], dtype=float)

    codec, actions = experience.layout.action, []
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


def _centred(values: Array) -> Array:
    return values - values.mean(axis=0)


def _covariances(actions: Array, effects: Array) -> tuple[Array, Array]:
    """[actions, effects]: the covariances, and their squared standard errors, which are never quite 0."""
    return actions.T @ effects / len(actions), (actions**2).T @ effects**2 / len(actions) ** 2 + 1e-24


def _rewards_conflict(samples: Sequence[_Sample]) -> bool:
    """Whether some action clearly pays one agent and clearly costs another."""
    highest = lowest = np.zeros(1)
    for sample in samples:
        covariance, variance = _covariances(sample.actions, sample.rewards)
        scores = covariance / np.sqrt(variance)
        highest, lowest = np.maximum(highest, scores), np.minimum(lowest, scores)
    return bool(((highest > _CLEAR_EFFECT) & (lowest < -_CLEAR_EFFECT)).any())


def _changes_differ(samples: Sequence[_Sample]) -> bool:
    """Whether some action clearly changes another agent's observation in another way than the first's."""
    first, first_variance = _covariances(samples[0].actions, samples[0].changes)
    for sample in samples[1:]:
        covariance, variance = _covariances(sample.actions, sample.changes)
        if ((covariance - first) ** 2 > _CLEAR_DIFFERENCE**2 * (variance + first_variance)).any():
            return True
    return False


def _recognisable(observations: Sequence[Array]) -> bool:
    """Whether a linear function, fitted to every other observation, names the agent of the rest."""
    seen = _centred(np.vstack(observations))
    seen = np.column_stack([seen / np.where(seen.std(axis=0) > 0, seen.std(axis=0), 1), np.ones(len(seen))])
    agents = np.repeat(np.arange(len(observations)), [len(each) for each in observations])
    # Both as one-hot and as a number, which is how observations usually give an identity.
    targets = np.column_stack([np.eye(len(observations))[agents], agents])
    scores = seen[1::2] @ np.linalg.lstsq(seen[::2], targets[::2], rcond=1e-6)[0]
    guesses = scores[:, :-1].argmax(axis=1), scores[:, -1].round()
    return any((guess == agents[1::2]).mean() >= _RECOGNISED for guess in guesses)
