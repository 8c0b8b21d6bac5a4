"""What one collection gives."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from paceline.experience.episodes import Episode, Episodes
from paceline.experience.experience import Experience
from paceline.experience.segment import Segment


class Rollout:
    """Steps of several environments and agents. Iterating gives its segments, policy by policy."""

    def __init__(
        self,
        experiences: Mapping[str, Experience],
        finished: Episodes,
        env_steps: int,
        writable: bool = False,
    ) -> None:
        self._experiences = dict(experiences)
        self._finished = finished
        self._writable = writable
        self.env_steps = env_steps

    @property
    def steps(self) -> int:
        """Decisions, over all agents."""
        return sum(experience.steps for experience in self._experiences.values())

    @property
    def episodes(self) -> list[Episode]:
        """The episodes that ended here. Their lengths and returns include their earlier steps."""
        return list(self._finished)

    def __iter__(self) -> Iterator[Segment]:
        for policy, experience in self._experiences.items():
            for index in range(len(experience.segments)):
                yield Segment(experience, index, policy, self._writable)

    def by_episode(self) -> dict[tuple[int, int], list[Segment]]:
        """The segments under (environment, episode number), in that order."""
        grouped = defaultdict(list)
        for segment in self:
            grouped[segment.env, segment.episode].append(segment)
        return dict(sorted(grouped.items()))

    def by_env(self) -> dict[int, list[Segment]]:
        """Each environment's segments, episode by episode."""
        grouped: dict[int, list[Segment]] = defaultdict(list)
        for (env, _), segments in self.by_episode().items():
            grouped[env] += segments
        return dict(grouped)

    def _view(self, writable: bool) -> "Rollout":
        return Rollout(self._experiences, self._finished, self.env_steps, writable)

    def _with_own_rows(self) -> "Rollout":
        """A read-only rollout whose rewards no later change to this one reaches."""
        copies = {
            name: dataclasses.replace(each, rows=each.rows.copy()) for name, each in self._experiences.items()
        }
        return Rollout(copies, self._finished, self.env_steps)

    @staticmethod
    def join(parts: Sequence["Rollout"]) -> "Rollout":
        """Rollouts of one sampler as one. A segment that was cut is joined to its continuation."""
        if len(parts) == 1:
            return parts[0]
        pieces = defaultdict(list)
        for part in parts:
            for policy, experience in part._experiences.items():
                pieces[policy].append(experience)
        return Rollout(
            {policy: Experience.concatenate(own).joined() for policy, own in pieces.items()},
            Episodes.concatenate([part._finished for part in parts]),
            sum(part.env_steps for part in parts),
        )
