"""The user's view of one segment."""

from typing import Any

from paceline.experience.experience import Experience
from paceline.experience.tables import ENDINGS, Ending
from paceline.spaces import Array

FILTERED = "paceline.filtered"
"""The extra that holds what an observation filter made of each row."""


class Segment:
    """One unbroken run of one agent, with one entry per step in each array.

    Observations and actions are stacked leaf by leaf, as a vector environment gives them. The arrays are
    views of the rollout wherever the dtype allows, and are read-only except in hooks and postprocessing.
    """

    def __init__(self, experience: Experience, index: int, policy: str, writable: bool = False) -> None:
        self._experience, self._index, self._writable = experience, index, writable
        record = experience.segments[index]
        self._first, self._length = int(record["offset"]), int(record["length"])
        self.policy = policy
        self.agent: str = experience.agents[index]
        self.env = int(record["env"])
        self.episode = int(record["episode"])
        self.start = int(record["start"])
        """The agent's steps in the episode before this segment."""
        self.ending: Ending = ENDINGS[record["ending"]]
        self._masked = bool(record["masked"])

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
        return self._decode(self._experience.layout.observation, self._view(self._experience.observations))

    @property
    def next_observations(self) -> Any:
        """The observation after each step. The last is the true final one, never that of a reset."""
        return self._decode(self._experience.layout.observation, self._view(self._experience.observations, 1))

    @property
    def final_observation(self) -> Any:
        codec = self._experience.layout.observation
        return codec.unstack(self._decode(codec, self._view(self._experience.observations, 1)[-1:]))[0]

    @property
    def filtered_observations(self) -> Array | None:
        """What the sampler's filter made of each observation and of the final one: one more than steps."""
        filtered = self._experience.extras.get(FILTERED)
        return None if filtered is None else self._view(filtered, extra=1)

    @property
    def actions(self) -> Any:
        """As sampled: the environment got Box actions clipped to their bounds."""
        return self._decode(self._experience.layout.action, self._view(self._experience.actions))

    @property
    def masks(self) -> Array | None:
        return self._view(self._experience.masks) if self._masked else None

    @property
    def rewards(self) -> Array:
        return self._view(self._experience.rows["reward"])

    @rewards.setter
    def rewards(self, rewards: Any) -> None:
        self.rewards[:] = rewards

    @property
    def trainable(self) -> Array:
        """False for a step that was played but is not to be trained on."""
        return self._view(self._experience.rows["trainable"])

    @property
    def log_probs(self) -> Array:
        return self._view(self._experience.rows["log_prob"])

    @property
    def versions(self) -> Array:
        return self._view(self._experience.rows["version"])

    @property
    def ticks(self) -> Array:
        """The environment's step in the episode at which each decision was made."""
        return self._view(self._experience.rows["tick"])

    @property
    def infos(self) -> list[Any] | None:
        """The `info` that came with each step's result, if they were recorded."""
        infos = self._experience.extras.get("infos")
        return None if infos is None else [info or {} for info in self._view(infos)]

    @property
    def extras(self) -> dict[str, Array]:
        """The actor's further outputs, if they were recorded."""
        return {
            name: self._view(values)
            for name, values in self._experience.extras.items()
            if name not in ("infos", FILTERED)
        }
