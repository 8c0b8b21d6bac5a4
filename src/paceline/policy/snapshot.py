"""One version of a policy, as a value."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

import numpy as np

from paceline.errors import InputError
from paceline.policy.architecture import Architecture
from paceline.policy.kernels import encode_features
from paceline.policy.normalizer import Statistics
from paceline.spaces import Array

_STATISTICS = ("observation_statistics", "state_statistics", "return_statistics")


@dataclass(frozen=True, eq=False, repr=False)
class Snapshot:
    """The actor's and the critic's weights, the statistics that they were trained with, and a version.

    It never changes, so it acts the same in every worker, after a reload and in an exported file.
    """

    architecture: Architecture
    weights: Mapping[str, Array]
    observation_statistics: Statistics
    state_statistics: Statistics
    return_statistics: Statistics
    """The critic predicts returns that are standardised by these."""
    version: int = 0
    masked: bool = False
    """Whether the policy was trained with action masks, and so needs one to act."""

    def __post_init__(self) -> None:
        views = {name: np.asarray(weight).view() for name, weight in self.weights.items()}
        for view in views.values():
            view.flags.writeable = False
        object.__setattr__(self, "weights", MappingProxyType(views))

    @staticmethod
    def _initial(architecture: Architecture, weights: Mapping[str, Array], clip: float = 10.0) -> "Snapshot":
        return Snapshot(
            architecture,
            weights,
            Statistics.initial(architecture.layout.observation.numbers, clip),
            Statistics.initial(architecture.state_size, clip),
            Statistics.initial((), np.inf),
        )

    def replace(self, **changes: Any) -> "Snapshot":
        return dataclasses.replace(self, **changes)

    def _check(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        """Refuse weights that lack these names and shapes, statistics of other widths, and NaN."""
        architecture = self.architecture
        for role, statistics, shape in (
            ("observation", self.observation_statistics, (architecture.layout.observation.numbers,)),
            ("state", self.state_statistics, (architecture.state_size,)),
        ):
            if not statistics.mean.shape == statistics.variance.shape == shape:
                raise InputError(
                    f"The {role} statistics need the shape {shape}, not {statistics.mean.shape}."
                )
            if not np.isfinite([statistics.mean, statistics.variance]).all():
                raise InputError(f"The {role} statistics hold NaN or infinity.")
        for name in sorted(shapes.keys() | self.weights.keys()):
            found = self.weights[name].shape if name in self.weights else "none"
            if found != shapes.get(name, "none"):
                raise InputError(
                    f"The weight {name!r} needs the shape {shapes.get(name, 'none')}, but has {found}."
                )
            if not np.isfinite(self.weights[name]).all():
                raise InputError(f"The weight {name!r} holds NaN or infinity.")

    def _features(self, observations: Array, identities: Array) -> Array:
        """The networks' input [rows, architecture.features] for observations, without their images."""
        codec = self.architecture.layout.observation
        features = np.empty((len(observations), self.architecture.features), np.float32)
        table = self.observation_statistics.table
        encode_features(observations, identities, codec.categories, codec.starts, table, features)
        return features

    def _reward_units(self, predictions: Array) -> Array:
        """The critic's predictions as values."""
        return predictions * self.return_statistics.std + self.return_statistics.mean

    def _to_data(self) -> dict[str, Any]:
        """Nested dicts of arrays and JSON values."""
        data = {"architecture": self.architecture.to_data(), "weights": dict(self.weights)}
        statistics = {name: dataclasses.asdict(getattr(self, name)) for name in _STATISTICS}
        statistics["return_statistics"].pop("clip")
        return data | statistics | {"version": self.version, "masked": self.masked}

    @staticmethod
    def _from_data(data: Mapping[str, Any]) -> "Snapshot":
        statistics = {name: Statistics(**{"clip": np.inf} | data[name]) for name in _STATISTICS}
        architecture = Architecture.from_data(data["architecture"])
        return Snapshot(
            architecture, data["weights"], version=data["version"], masked=data["masked"], **statistics
        )

    def __reduce__(self) -> Any:
        return Snapshot._from_data, (self._to_data(),)

    def __repr__(self) -> str:
        return f"<Snapshot version {self.version} for {self.architecture.layout}>"
