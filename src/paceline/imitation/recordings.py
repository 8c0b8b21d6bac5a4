"""Demonstrations that were recorded: `Trajectory` objects, or a Minari dataset."""

import dataclasses
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from paceline.envs import EnvFactory, EnvInfo, stacked_layout
from paceline.errors import InputError, import_extra, logger, suggest
from paceline.experience import Experience, Trajectory
from paceline.experience.trajectory import to_experience
from paceline.imitation.cloning import as_played
from paceline.spaces import MASK_KEY, ActionCodec, Codec, Layout, Space
from paceline.training.setup import RunSetup


def read_recordings(dataset: Any, run: RunSetup, factory: EnvFactory) -> dict[str, Experience]:
    """Each policy's episodes."""
    with dataclasses.replace(factory, frame_stack=1).borrow(range(1), run.config.seed) as adapter:
        unstacked = EnvInfo.of(adapter, run.config.roster)
    dataset = _load_minari(dataset) if isinstance(dataset, str) else dataset
    episodes: dict[str, list[Experience]] = {name: [] for name in run.backends}
    clipped: list[tuple[int, int]] = []
    for number, trajectory in enumerate(_trajectories(dataset)):
        if not isinstance(trajectory, Trajectory):
            raise InputError(f"Episode {number} of the dataset must be a Trajectory, not {trajectory!r:.60}.")
        agent = str(trajectory.agent) if unstacked.multi_agent else next(iter(unstacked.layouts))
        if agent not in run.agent_policies:
            raise InputError(
                f"Episode {number} of the dataset has the agent {agent!r}, which the environment lacks."
                + suggest(agent, run.agent_policies)
            )
        name = run.agent_policies[agent]
        episode = _stacked(_checked(trajectory, number, unstacked.layouts[agent]), run.config.frame_stack)
        episode.segments["identity"] = run.policies.identity(agent, name)
        episode.rows["foreign"] = True
        episodes[name].append(episode)
        clipped += [(number, step) for step in _clipped_steps(episode)]
    for name, own in episodes.items():
        if not any(each.is_trained.any() for each in own):
            raise InputError(f"The dataset has no trainable step for the policy {name!r}.")
    if _is_minari(dataset):
        _check_action_space(dataset.action_space, next(iter(unstacked.layouts.values())))
    if clipped:
        logger.warning(
            f"{len(clipped):,} of the dataset's actions are not within the action space, first in episode "
            f"{clipped[0][0]}, step {clipped[0][1]}. They are clipped, as the environment would get them."
        )
    return {name: Experience.concatenate(own) for name, own in episodes.items()}


def mean_return(recordings: Collection[Experience]) -> float:
    rewards = sum(each.rows["reward"].sum() for each in recordings)
    return float(rewards / sum(len(each.segments) for each in recordings))


def _load_minari(name: str) -> Any:
    minari = import_extra("minari", "minari", "A Minari dataset")
    try:
        return minari.load_dataset(name)
    except (FileNotFoundError, ValueError) as error:
        raise InputError(f"Minari cannot load the dataset {name!r}: {error}") from None


def _is_minari(dataset: Any) -> bool:
    return hasattr(dataset, "iterate_episodes")


def _check_action_space(space: Space, layout: Layout) -> None:
    """Actions of another range may all be valid here, and yet mean something else."""
    own, wanted = ActionCodec(space), layout.action
    for name in ("categories", "starts", "center", "scale"):
        found, expected = getattr(own, name), getattr(wanted, name)
        if found.shape != expected.shape or not np.allclose(found, expected):
            raise InputError(
                f"The dataset's action space is {space}, but the environment's is {wanted.space}."
            )


def _clipped_steps(episode: Experience) -> list[int]:
    changed = (as_played(episode) != episode.actions).any(axis=1)
    return list(np.flatnonzero(changed & episode.is_trained))


def _trajectories(dataset: Any) -> Iterable[Any]:
    if _is_minari(dataset):
        return _minari_trajectories(dataset)
    if not isinstance(dataset, Iterable) or isinstance(dataset, Mapping):
        raise InputError(
            f"dataset must be a Minari dataset, its id, or Trajectory objects, not {dataset!r:.60}."
        )
    return dataset


def _minari_trajectories(dataset: Any) -> Iterator[Trajectory]:
    for episode in dataset.iterate_episodes():
        steps, masks = len(episode.rewards), (episode.infos or {}).get(MASK_KEY)
        yield Trajectory(
            observations=_first(episode.observations, steps),
            actions=episode.actions,
            rewards=episode.rewards,
            masks=None if masks is None else _first(masks, steps),
        )


def _first(stacked: Any, steps: int) -> Any:
    """Minari also stores what came after the last action."""
    if isinstance(stacked, Mapping):
        return {key: _first(each, steps) for key, each in stacked.items()}
    return tuple(_first(each, steps) for each in stacked) if isinstance(stacked, tuple) else stacked[:steps]


def _checked(trajectory: Trajectory, number: int, layout: Layout) -> Experience:
    """Cloning needs no probabilities, and nothing of what came after the last action."""
    unneeded = {"ending": "terminated", "final_observation": None, "values": None}
    trajectory = dataclasses.replace(trajectory, log_probs=np.zeros(np.size(trajectory.rewards)), **unneeded)  # type: ignore[arg-type]
    try:
        return to_experience(trajectory, layout, layout.critic_features)
    except InputError as error:
        step, problem = _place_of(error, trajectory, layout)
        raise InputError(f"Episode {number} of the dataset, step {step}: {problem}") from None


def _place_of(error: InputError, trajectory: Trajectory, layout: Layout) -> tuple[int, str]:
    """The first step with a fault, and the fault. One in the shape of a whole array is at step 0."""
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


def _stacked(episode: Experience, frames: int) -> Experience:
    """As `FrameStack` does it: the first observation fills the stack."""
    if frames == 1:
        return episode
    layout, count = stacked_layout(episode.layout, frames), len(episode.rows)
    sources = np.maximum(np.arange(count)[:, np.newaxis] + np.arange(1 - frames, 1), 0)
    values = {part.path: part.view(episode.observations) for part in episode.layout.observation.parts}
    rows = np.zeros((count, layout.observation.width), np.float32)
    for part in layout.observation.parts:
        part.view(rows)[...] = values[part.path][sources]
    return dataclasses.replace(episode, layout=layout, observations=rows)
