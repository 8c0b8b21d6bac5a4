"""The result of one collection: as arrays for Paceline's own use, and as segments for the user."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from paceline.experience.episodes import Episode, EpisodeTable
from paceline.experience.experience import Experience
from paceline.experience.moving import PIECE_BYTES, moved_together
from paceline.experience.segment import Segment


@dataclass(frozen=True)
class RolloutData:
    experiences: Mapping[str, Experience]
    """By policy."""
    env_steps: int
    episodes: EpisodeTable = field(default_factory=EpisodeTable)
    """The episodes that ended in this rollout."""

    @property
    def steps(self) -> int:
        return sum(experience.steps for experience in self.experiences.values())

    def with_own_rows(self) -> "RolloutData":
        """A copy with its own row table, which later changes to this one's rewards do not affect."""
        copies = {
            name: dataclasses.replace(each, rows=each.rows.copy()) for name, each in self.experiences.items()
        }
        return dataclasses.replace(self, experiences=copies)

    @staticmethod
    def side_by_side(parts: Sequence["RolloutData"]) -> list["RolloutData"]:
        """The same rollouts, with large observations moved so that concatenating them needs no copy.

        This destroys the observations of `parts`, so nobody else may hold them.
        """
        tables = [dict(part.experiences) for part in parts]
        for policy in {policy for table in tables for policy in table}:
            holders = [table for table in tables if policy in table]
            observations = [table[policy].observations for table in holders]
            if len(holders) > 1 and sum(each.nbytes for each in observations) >= PIECE_BYTES:
                for table, moved in zip(holders, moved_together(observations), strict=True):
                    table[policy] = dataclasses.replace(table[policy], observations=moved)
        return [
            dataclasses.replace(part, experiences=table) for part, table in zip(parts, tables, strict=True)
        ]

    @staticmethod
    def join(parts: Sequence["RolloutData"]) -> "RolloutData":
        if len(parts) == 1:
            return parts[0]
        pieces = defaultdict(list)
        for part in parts:
            for policy, experience in part.experiences.items():
                pieces[policy].append(experience)
        return RolloutData(
            {policy: Experience.concatenate(own).joined() for policy, own in pieces.items()},
            sum(part.env_steps for part in parts),
            EpisodeTable.concatenate([part.episodes for part in parts]),
        )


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
