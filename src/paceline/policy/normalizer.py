"""Running statistics, and the clipped standardisation that uses them."""

import threading
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from paceline.config.values import checked, count, number
from paceline.errors import InputError
from paceline.machine import require_memory
from paceline.policy.kernels import column_moments
from paceline.spaces import FLOAT32_MAX, Array, Codec


@dataclass(frozen=True, eq=False)
class Statistics:
    """An immutable float64 mean and variance per column. Calling it standardises and clips."""

    count: float
    mean: Array
    variance: Array
    clip: float = 10.0
    nonzero: Array | None = None
    """The share of each column's samples that were not 0, if that is counted."""

    def __post_init__(self) -> None:
        self.mean.flags.writeable = self.variance.flags.writeable = False

    @staticmethod
    def initial(shape: int | tuple[int, ...], clip: float = 10.0) -> "Statistics":
        """Return statistics of no samples: mean 0 and variance 1."""
        return Statistics(0.0, np.zeros(shape), np.ones(shape), clip)

    @property
    def varied(self) -> Array:
        """Whether each column has varied. A fixed epsilon would hide tiny scales, so it is relative."""
        return (self.count > 0) & (np.sqrt(self.variance) > 1e-7 * abs(self.mean) + 1e-20)

    @cached_property
    def std(self) -> Array:
        """The standard deviation, or 1 for a column that has not varied.

        Over all samples, a column that is seldom nonzero would have its rare values magnified. So with
        `nonzero`, the squared deviations are divided by the number of nonzero samples.
        """
        shares = 1.0 if self.nonzero is None else np.where(self.nonzero > 0, self.nonzero, 1.0)
        return np.where(self.varied, np.sqrt(self.variance / shares), 1.0)

    @property
    def usual_deviation(self) -> Array:
        """What outliers are measured by. For a column that has not varied, it is its own size, or 1."""
        return np.where(self.varied, self.std, np.maximum(abs(self.mean), 1.0))

    @cached_property
    def table(self) -> Array:
        """float32 [3, columns] for kernels: the mean, 1 / std and the clip."""
        clip = np.full(self.mean.shape, min(self.clip, FLOAT32_MAX))
        return np.array([self.mean, 1 / self.std, clip], np.float32)

    def pooled(self, columns: Array, flags: Array | None) -> "Statistics":
        """Return the statistics of a vector, from those of its copies in `columns` [copies, size].

        The columns `flags` [copies], if given, hold 1 where a copy is present. An absent one is all zeros.
        """
        present = len(columns) if flags is None else self.mean[flags].sum()
        if not present:
            return Statistics.initial(columns.shape[1], self.clip)
        means = self.mean[columns]
        mean = means.sum(axis=0) / present
        squares = (self.variance[columns] + (means - mean) ** 2).sum(axis=0)
        variance = np.maximum(squares - (len(columns) - present) * mean**2, 0) / present
        return Statistics(self.count, mean, variance, self.clip)

    def check_width(self, values: Any) -> None:
        if self.mean.ndim and np.shape(values)[-1:] != self.mean.shape:
            raise InputError(
                f"The normalizer has {len(self.mean)} columns, but got the shape {np.shape(values)}."
            )

    def __call__(self, values: Any) -> Array:
        self.check_width(values)
        return np.clip((values - self.mean) / self.std, -self.clip, self.clip).astype(np.float32)

    def unstandardize(self, values: Array) -> Array:
        return values * self.std + self.mean

    def shifted(self, offset: float) -> "Statistics":
        """Return the statistics of the same samples with `offset` added to each."""
        return replace(self, mean=np.asarray(self.mean + offset))

    def counting_nonzero(self) -> "Statistics":
        """Return these statistics, with `nonzero` counted from now on. Earlier samples count as nonzero."""
        return replace(self, nonzero=np.ones_like(self.mean)) if self.nonzero is None else self

    def __reduce__(self) -> Any:
        return Statistics, (self.count, self.mean, self.variance, self.clip, self.nonzero)

    def merged(self, batch: Array, rows: Array | None = None) -> "Statistics":
        """Return the statistics with a batch added (Chan, Golub and LeVeque, 1979).

        It is [n, columns], or else these `rows` of a float32 table that begins with those columns.
        """
        size = len(batch if rows is None else rows)
        if not size:
            return self
        if rows is None:
            mean, variance = batch.mean(axis=0, dtype=np.float64), batch.var(axis=0, dtype=np.float64)
            nonzero = None if self.nonzero is None else np.mean(batch != 0, axis=0)
        else:
            mean, variance, nonzero = np.zeros((3, len(self.mean)))
            column_moments(batch, rows, mean, variance, nonzero)
        total, shift = self.count + size, mean - self.mean
        share = size / total
        merged = (1 - share) * self.variance + share * variance + share * (1 - share) * shift**2
        nonzero = None if self.nonzero is None else self.nonzero + share * (nonzero - self.nonzero)
        return Statistics(
            total, np.asarray(self.mean + share * shift), np.asarray(merged), self.clip, nonzero
        )


class Normalizer:
    """A running mean and variance of observations. Calling it standardises and clips. It is thread-safe.

    Args:
        size: The number of entries in a flat observation.
        clip: Standardised values are clipped to ±clip. Infinity turns clipping off.
    """

    def __init__(self, size: int, clip: float = 10.0) -> None:
        size = checked("size", count(), size)
        require_memory(64 * size, f"A normalizer of the size {size:,}")
        clip = clip if clip == np.inf else checked("clip", number(positive=True), clip)
        self._statistics = Statistics.initial(size, clip)
        self._lock = threading.Lock()

    def update(self, observations: Any) -> None:
        """Add observations to the statistics.

        Args:
            observations: An array [n, size], or one observation [size].

        Raises:
            InputError: The shape is wrong or a value is not finite. The statistics are unchanged.
        """
        batch, size = Codec.as_numbers(observations, "observations"), len(self._statistics.mean)
        self._statistics.check_width(batch)
        if not np.isfinite(batch).all():
            raise InputError("The normalizer got NaN or infinity. Its statistics are unchanged.")
        with self._lock:
            self._statistics = self._statistics.merged(batch.reshape(-1, size))

    def frozen(self) -> Statistics:
        """Return the current statistics as a callable that standardises and clips, and never changes."""
        return self._statistics

    def __call__(self, observations: Any) -> Array:
        """Standardise and clip observations [..., size], without updating the statistics."""
        return self._statistics(observations)
