"""The values that a search may give a setting, each with a position from 0 to 1."""

import math
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Range:
    low: float
    high: float
    scale: str = "linear"
    """What is spread evenly: x if "linear", log x if "log", and log(1 - x) if "complement"."""
    whole: bool = False

    def __contains__(self, value: Any) -> bool:
        return value is not None and self.low <= value <= self.high

    def position(self, value: float | None) -> float | None:
        """A value outside the range is placed at its nearer end."""
        if value is None:
            return None
        start, end = self._ends()
        return (self._scaled(min(max(value, self.low), self.high)) - start) / (end - start)

    def value_at(self, position: float) -> float:
        """Rounded to a hundredth of the range or finer, so that what is shown is what was run."""
        start, end = self._ends()
        value = scaled = start + position * (end - start)
        slope = 1.0
        if self.scale == "log":
            value = slope = math.exp(scaled)
        elif self.scale == "complement":
            slope = math.exp(-scaled)
            value = 1 - slope
        decimals = None if self.whole else 2 - math.floor(math.log10(slope * (end - start)))
        return min(max(round(value, decimals), self.low), self.high)

    def _ends(self) -> tuple[float, float]:
        margin = 0.5 if self.whole else 0  # Or the first and last numbers would be drawn half as often.
        return self._scaled(self.low - margin), self._scaled(self.high + margin)

    def _scaled(self, value: float) -> float:
        if self.scale == "complement":
            return -math.log(1 - value)
        return math.log(value) if self.scale == "log" else value


@dataclass(frozen=True)
class Choice:
    options: list[Any]
    ordered: bool = False
    """Whether the options are numbers, in rising order."""

    def __contains__(self, value: Any) -> bool:
        return value in self.options

    def position(self, value: Any) -> float | None:
        """A number that is no option is placed with the nearest, and anything else nowhere."""
        if self.ordered and value is not None:
            value = min(self.options, key=lambda option: abs(option - value))
        return (self.options.index(value) + 0.5) / len(self.options) if value in self.options else None

    def value_at(self, position: float) -> Any:
        return self.options[min(int(position * len(self.options)), len(self.options) - 1)]


Space = dict[str, Range | Choice]
