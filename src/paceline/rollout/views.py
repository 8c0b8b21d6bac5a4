"""The user's views of collected transitions, `Segment` and `Rollout`, and their postprocess function."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from paceline.config.values import check_function
from paceline.errors import InputError
from paceline.rollout.actors import with_optional_argument
from paceline.rollout.episodes import Episode
from paceline.rollout.experience import INFOS, Experience, RolloutData
from paceline.rollout.tables import ENDINGS, SEGMENT, Ending
from paceline.spaces import Array

FILTERED = "paceline.filtered"
"""The extra that holds what an observation filter made of each row."""
_SEGMENT_FIELDS = SEGMENT.names or ()


class Segment:
    """Consecutive transitions of one agent in one episode, with one entry per transition in each array.

    Observations and actions are stacked as from a vector environment. The arrays are views of the rollout
    wherever the dtype allows, and are read-only except in hooks and postprocessing.

    Attributes:
        policy: The name of the policy that acted.
        agent: The agent's name.
        env: The number of the environment.
        episode: The episode's number within that environment.
        start: The number of the agent's transitions in the episode before this segment.
        ending: "terminated", "truncated", or "cut" if collection stopped before the episode ended.
    """

    def __init__(self, experience: Experience, index: int, policy: str, writable: bool = False) -> None:
        self._experience, self._index, self._writable = experience, index, writable
        record = dict(zip(_SEGMENT_FIELDS, experience.segments.item(index), strict=True))
        self._first: int = record["offset"]
        self._length: int = record["length"]
        self.policy = policy
        self.agent: str = experience.agents[index]
        self.env: int = record["env"]
        self.episode: int = record["episode"]
        self.start: int = record["start"]
        self.ending: Ending = ENDINGS[record["ending"]]

    def __len__(self) -> int:
        return self._length

    def __repr__(self) -> str:
        place = f"env {self.env}, episode {self.episode}"
        return f"<Segment of {self.agent!r}: {place}, {len(self)} steps, {self.ending}>"

    def _view(self, column: Array, shift: int = 0, extra: int = 0) -> Array:
        view = column[self._first + shift : self._first + shift + self._length + extra]
        view.flags.writeable = self._writable
        return view

    def _decode(self, codec: Any, rows: Array) -> Any:
        return codec.read_raw(rows, self._writable)

    @property
    def observations(self) -> Any:
        """The observation before each action, not normalised."""
        return self._decode(self._experience.layout.observation, self._view(self._experience.observations))

    @property
    def next_observations(self) -> Any:
        """The observation after each step. The last is the true final one, never that of a reset."""
        return self._decode(self._experience.layout.observation, self._view(self._experience.observations, 1))

    @property
    def final_observation(self) -> Any:
        """The observation after the last transition."""
        codec = self._experience.layout.observation
        return codec.unstack(self._decode(codec, self._view(self._experience.observations, 1)[-1:]))[0]

    @property
    def filtered_observations(self) -> Array | None:
        """The observation filter's output for each observation and the final one. None without a filter."""
        filtered = self._experience.extras.get(FILTERED)
        return None if filtered is None else self._view(filtered, extra=1)

    @property
    def actions(self) -> Any:
        """The actions as sampled. The environment got Box actions clipped to their bounds."""
        return self._decode(self._experience.layout.action, self._view(self._experience.actions))

    @property
    def masks(self) -> Array | None:
        """bool [transitions, logits]: True where a choice was legal. None if there were no masks."""
        return (
            self._view(self._experience.masks) if self._experience.segments["masked"][self._index] else None
        )

    @property
    def rewards(self) -> Array:
        """The reward that followed each action. A hook or postprocessing function may assign to it."""
        return self._view(self._experience.rows["reward"])

    @rewards.setter
    def rewards(self, rewards: Any) -> None:
        self.rewards[:] = rewards

    @property
    def trainable(self) -> Array:
        """False for a transition that must not be trained on."""
        return self._view(self._experience.rows["trainable"])

    @property
    def log_probs(self) -> Array:
        """The actions' log-probabilities under the policy that acted."""
        return self._view(self._experience.rows["log_prob"])

    @property
    def versions(self) -> Array:
        """The version of the policy that chose each action."""
        return self._view(self._experience.rows["version"])

    @property
    def ticks(self) -> Array:
        """The environment's step in the episode at which each action was chosen."""
        return self._view(self._experience.rows["tick"])

    @property
    def infos(self) -> list[Any] | None:
        """The `info` that came with each step's result, if they were recorded."""
        rows = self._first + np.arange(self._length)
        return self._experience.infos(rows) if INFOS in self._experience.extras else None

    @property
    def extras(self) -> dict[str, Array]:
        """The actor's further outputs, if they were recorded."""
        return {
            name: self._view(values)
            for name, values in self._experience.extras.items()
            if name not in (INFOS, FILTERED)
        }


def unchanging_source(segment: Segment) -> tuple[Experience, int] | None:
    """Return the experience that the segment is a view of, and its index there. None within a hook."""
    return None if segment._writable else (segment._experience, segment._index)


def copy_of(segment: Segment) -> Experience:
    """Return a copy of the segment's rows."""
    return segment._experience.select(np.array([segment._index])).compacted()


class Rollout:
    """The transitions collected from several environments and agents.

    Iterating gives its `Segment` objects, policy by policy.

    Attributes:
        env_steps: The number of environment steps.
    """

    def __init__(self, data: RolloutData, writable: bool = False) -> None:
        self._data, self._writable = data, writable
        self.env_steps = data.env_steps

    @property
    def steps(self) -> int:
        """The number of transitions, over all agents."""
        return self._data.steps

    @property
    def episodes(self) -> list[Episode]:
        """The episodes that ended in this rollout. Their lengths and returns include earlier steps."""
        return list(self._data.episodes)

    def __iter__(self) -> Iterator[Segment]:
        for policy, experience in self._data.experiences.items():
            for index in range(len(experience.segments)):
                yield Segment(experience, index, policy, self._writable)

    def by_episode(self) -> dict[tuple[int, int], list[Segment]]:
        """Return the segments grouped and sorted by (environment, episode number)."""
        grouped = defaultdict(list)
        for segment in self:
            grouped[segment.env, segment.episode].append(segment)
        return dict(sorted(grouped.items()))

    def by_env(self) -> dict[int, list[Segment]]:
        """Return each environment's segments, in the order of their episodes."""
        grouped: dict[int, list[Segment]] = defaultdict(list)
        for (env, _), segments in self.by_episode().items():
            grouped[env] += segments
        return dict(grouped)

    @staticmethod
    def join(parts: Sequence["Rollout"]) -> "Rollout":
        """Combine rollouts into one. A segment that was cut is joined to its continuation.

        Args:
            parts: The rollouts to combine.
        """
        return parts[0] if len(parts) == 1 else Rollout(RolloutData.join([part._data for part in parts]))


Postprocess = Callable[[Segment, list[Segment]], None]


def as_postprocess(function: Any) -> Postprocess | None:
    """The user's function of one or two arguments as one of two, which refuses new data as its result."""
    check_function("postprocess", function)
    if function is None:
        return None
    call = with_optional_argument(function, ".*others.*")

    def postprocess(segment: Segment, others: list[Segment]) -> None:
        result = call(segment, others)
        if result is None or result is segment or np.isscalar(result):
            return
        # NumPy's functions return the array that `out=` names.
        columns = segment.rewards, segment.observations, segment.actions
        if not (isinstance(result, np.ndarray) and any(np.array_equal(result, each) for each in columns)):
            raise InputError(
                f"postprocess returned a value of the type {type(result).__name__}, which would be lost. "
                "It must change the segment in place, as in segment.rewards[:] = new_rewards."
            )

    return postprocess


def postprocess_rollout(rollout: RolloutData, function: Postprocess | None) -> RolloutData:
    """Call `function(segment, others)`, which changes the segment in place.

    `others` are the other agents' segments of the same episode, read-only and as they were before any call.
    """
    if function is None:
        return rollout
    originals = Rollout(rollout.with_own_rows()).by_episode()
    for key, segments in Rollout(rollout, writable=True).by_episode().items():
        for segment in segments:
            function(segment, [other for other in originals[key] if other.agent != segment.agent])
            if not np.isfinite(segment.rewards).all():
                raise InputError(f"postprocess left a reward that is not finite in {segment!r}.")
    for experience in rollout.experiences.values():
        if problem := experience.find_fault():
            raise InputError(f"After postprocess, {problem}.")
    return rollout
