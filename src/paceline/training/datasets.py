"""Recorded episodes, for imitation and for off-policy training: `Trajectory` objects, or a Minari dataset."""

import dataclasses
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from paceline.algorithms.interface import PolicyState
from paceline.algorithms.normalization import Outliers, with_merged_statistics
from paceline.algorithms.off_policy import with_dataset
from paceline.algorithms.replay import replay_row_bytes
from paceline.config import Config
from paceline.config.settings import is_off_policy
from paceline.envs import EnvFactory, EnvInfo
from paceline.errors import InputError, import_extra, suggest
from paceline.machine import require_memory
from paceline.rollout.experience import Experience
from paceline.rollout.trajectory import Trajectory, to_experience, without_log_probs
from paceline.spaces import MASK_KEY, ActionCodec, Codec, Layout, stacked_layout
from paceline.spaces.codec import is_list
from paceline.spaces.stacking import stack_rows
from paceline.training.bounds import Overshoot, check_same_scale
from paceline.training.setup import RunSetup

ACTIONS_IN_OTHER_UNITS = (
    "The actions lie so far beyond them that they may be in other units. Convert them or, "
    "if the environment clipped them, clip them."
)
_COPIES = 4  # While a dataset is read: its episodes, those joined, their stacked frames, and the buffer.


def with_earlier_data(run: RunSetup, dataset: Any, factory: EnvFactory) -> RunSetup:
    """Return a new run whose replay buffers hold a dataset."""
    config, dataset = run.config, opened(dataset)
    if not is_off_policy(config):
        raise InputError(
            f"{config.algo} learns only from its own steps, so a dataset needs algo sac or dqn. "
            "Or clone the dataset with imitate, and start from that with init_from."
        )
    if not run.agent_policies:
        raise InputError(
            "A dataset needs each agent's policy in advance, so policy_map cannot be a function."
        )
    unstacked = unstacked_info(factory, config)
    check_recorded_spaces(dataset, next(iter(unstacked.layouts.values())))
    policies = dict(run.first_state.policies)
    row_bytes = _COPIES * max(replay_row_bytes(each.snapshot.architecture) for each in policies.values())
    episodes: dict[str, list[Experience]] = {name: [] for name in policies}
    overshoots = {agent: Overshoot.of(layout.action) for agent, layout in unstacked.layouts.items()}
    rows = 0
    for number, trajectory in enumerate(trajectories(dataset)):
        agent = agent_of(trajectory, number, unstacked, run.agent_policies)
        name = run.agent_policies[agent]
        if name not in policies:
            raise InputError(f"Episode {number} of the dataset is of {agent!r}, whose policy is frozen.")
        episode = checked_episode(trajectory, number, 0, unstacked.layouts[agent])
        episode.segments["identity"] = run.policies.identity(agent, name)
        if trajectory.log_probs is None:  # Otherwise they are a policy's samples, and were clipped.
            for overshoot in overshoots[agent].values():
                overshoot.add(episode.actions[:-1], np.arange(episode.steps), number)
        rows += len(episode.rows)
        require_memory(rows * row_bytes, f"A dataset of {rows:,} steps", "Use a part of its episodes.")
        episodes[name].append(_stacked(episode, config.frame_stack))
    for own in overshoots.values():
        for overshoot in own.values():
            overshoot.refuse(overshoot.far, ACTIONS_IN_OTHER_UNITS)
    if not rows:
        raise InputError("The dataset has no episode.")
    for name, own_episodes in episodes.items():
        if own_episodes:
            policies[name] = _with_episodes(policies[name], Experience.concatenate(own_episodes), run)
    return dataclasses.replace(run, first_state=run.first_state.replace(policies=policies))


def _with_episodes(state: PolicyState, episodes: Experience, run: RunSetup) -> PolicyState:
    snapshot = state.snapshot
    if run.config.normalize_observations and not snapshot.observation_statistics.count:
        snapshot = with_merged_statistics(snapshot, episodes, Outliers(snapshot, run.config, frozenset()))
    return with_dataset(dataclasses.replace(state, snapshot=snapshot), episodes, run.config)


def _stacked(episode: Experience, frames: int) -> Experience:
    if frames == 1:
        return episode
    steps = np.maximum(np.arange(len(episode.rows))[:, np.newaxis] + np.arange(1 - frames, 1), 0)
    single = dataclasses.replace(episode.layout, critic=None)
    observations = stack_rows(single, episode.observations[steps])
    return dataclasses.replace(
        episode, layout=stacked_layout(episode.layout, frames), observations=observations
    )


def unstacked_info(factory: EnvFactory, config: Config) -> EnvInfo:
    """Return the facts about an environment with single frames, as a dataset has them."""
    with dataclasses.replace(factory, frame_stack=1).borrow(range(1), config.seed) as adapter:
        return EnvInfo.of(adapter, config.roster)


def agent_of(trajectory: Any, number: int, env_info: EnvInfo, agent_policies: Mapping[str, str]) -> str:
    """Return the agent that an episode of a dataset belongs to."""
    if not isinstance(trajectory, Trajectory):
        raise InputError(f"Episode {number} of the dataset must be a Trajectory, not {trajectory!r:.60}.")
    agent = str(trajectory.agent) if env_info.multi_agent else next(iter(env_info.layouts))
    if agent not in agent_policies:
        raise InputError(
            f"Episode {number} of the dataset has the agent {agent!r}, which the environment lacks."
            + suggest(agent, agent_policies)
        )
    return agent


def checked_episode(trajectory: Trajectory, number: int, start: int, layout: Layout) -> Experience:
    """Validate an episode, or its part from the step `start` on. An error names the episode and the step."""
    trajectory = dataclasses.replace(without_log_probs(trajectory), values=None, version=0)
    try:
        return to_experience(trajectory, layout, layout.critic_features)
    except InputError as error:
        step, problem = _place_of(error, trajectory, layout)
        raise InputError(f"Episode {number} of the dataset, step {start + step}: {problem}") from None


def opened(name: Any) -> Any:
    """Return the Minari dataset that a string names, and anything else as it is."""
    if not isinstance(name, str):
        return name
    minari = import_extra("minari", "minari", "A Minari dataset")
    try:
        return minari.load_dataset(name)
    except (FileNotFoundError, ValueError) as error:
        raise InputError(f"Minari cannot load the dataset {name!r}: {error}") from None


def is_minari(dataset: Any) -> bool:
    return hasattr(dataset, "iterate_episodes")


def check_recorded_spaces(dataset: Any, layout: Layout) -> None:
    """Refuse a Minari dataset with other spaces. Its values may be valid here, and mean something else."""
    if not is_minari(dataset):
        return
    space = dataset.action_space
    own, wanted = ActionCodec(space), layout.action
    for name in ("categories", "starts", "center", "scale"):
        found, expected = getattr(own, name), getattr(wanted, name)
        if found.shape != expected.shape or not np.allclose(found, expected):
            raise InputError(
                f"The dataset's action space is {space}, but the environment's is {wanted.space}."
            )
    check_same_scale(dataset.observation_space, layout.observation)


def trajectories(dataset: Any) -> Iterable[Any]:
    if is_minari(dataset):
        return _minari_trajectories(dataset)
    if not isinstance(dataset, Iterable) or isinstance(dataset, Mapping):
        raise InputError(
            f"dataset must be a Minari dataset, its id, or Trajectory objects, not {dataset!r:.60}."
        )
    return dataset


def _minari_trajectories(dataset: Any) -> Iterator[Trajectory]:
    for episode in dataset.iterate_episodes():
        # Minari also stores what came after the last action.
        steps, masks = slice(len(episode.rewards)), (episode.infos or {}).get(MASK_KEY)
        yield Trajectory(
            observations=sliced(episode.observations, steps),
            actions=episode.actions,
            rewards=episode.rewards,
            ending="terminated" if episode.terminations[-1:].any() else "truncated",
            final_observation=_last(episode.observations),
            masks=None if masks is None else sliced(masks, steps),
        )


def _last(values: Any) -> Any:
    if isinstance(values, Mapping):
        return {key: _last(each) for key, each in values.items()}
    return tuple(map(_last, values)) if isinstance(values, tuple) else values[-1]


def sliced(values: Any, part: slice, steps: int | None = None) -> Any:
    """Return some steps of values that are listed or stacked.

    A tuple with `steps` entries counts as a list.
    """
    if isinstance(values, Mapping):
        return {key: sliced(each, part) for key, each in values.items()}
    if isinstance(values, tuple) and len(values) != steps:
        return tuple(sliced(each, part) for each in values)
    if values is None:
        return None
    return (values if is_list(values) else np.atleast_1d(values))[part]


def _place_of(error: InputError, trajectory: Trajectory, layout: Layout) -> tuple[int, str]:
    """Return the first step with a fault, and the fault. One in the shape of a whole array is at step 0."""
    if found := re.search(r" \(row (\d+)\)| at step (\d+)", str(error)):
        return int(found[1] or found[2]), str(error).replace(found[0], "")
    columns: list[tuple[Codec, Any]] = [
        (layout.observation, trajectory.observations),
        (layout.action, trajectory.actions),
    ]
    for codec, values in columns:
        for step, value in enumerate(values if isinstance(values, list) else ()):
            try:
                codec.encode(value)
            except InputError as own:
                return step, str(own)
    return 0, str(error)
