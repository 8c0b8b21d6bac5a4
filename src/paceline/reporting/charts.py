"""Curves averaged over seeds, and line charts and scatter plots as inline SVG."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from paceline.reporting.markup import Markup, element
from paceline.runs.estimates import mean_interval
from paceline.spaces import Array

MOST_POINTS = 200

WIDE, LARGE, SMALL = (1080, 260), (520, 300), (336, 190)

_LEFT, _RIGHT, _TOP, _BOTTOM = 50, 16, 8, 38
_MOST_DOTS, _MOST_TRACE_POINTS = 12, 1000
_CHARACTER_WIDTH = 7
# The first six are Okabe and Ito's, which stay apart for colour-blind readers.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7f7f7f", "#7b52ab")


@dataclass(frozen=True)
class Curve:
    """The mean of a metric over seeds, with its confidence interval."""

    x: Array
    mean: Array
    low: Array
    high: Array
    """The ends of the 95% interval. NaN where there is none."""
    complete: int
    """How many of the points every seed has reached."""
    extent: tuple[float, float]
    """The lowest and the highest value of any seed."""


def downsample(values: Array) -> Array:
    """Average neighbouring values down to at most `MOST_POINTS`, so that no measurement is left out."""
    if len(values) <= MOST_POINTS:
        return values
    edges = np.linspace(0, len(values), MOST_POINTS + 1).astype(np.int64)
    return np.add.reduceat(values, edges[:-1]) / np.diff(edges)


def curve_of(seeds: Iterable[tuple[Array, Array]]) -> Curve | None:
    """Return the mean curve of seeds, each given as (x, y), or None if none has a point.

    Every seed is interpolated at the longest one's x values, and counts only up to its own last point.
    """
    series = sorted(
        ((downsample(x), downsample(y)) for x, y in seeds if len(x)), key=lambda seed: -seed[0][-1]
    )
    if not series:
        return None
    grid = series[0][0]
    grid = grid[grid >= max(x[0] for x, _ in series)]
    values = np.array([np.interp(grid, x, y) for x, y in series])
    present = np.sum([grid <= x[-1] for x, _ in series], axis=0)
    mean = np.cumsum(values, axis=0)[present - 1, np.arange(len(grid))] / present
    # No interval once a seed has ended: if it stopped at a target, the rest are a biased sample.
    is_complete = present == len(series)
    low, high = np.where(is_complete, mean_interval(values)[1:], np.nan)
    return Curve(grid, mean, low, high, int(is_complete.sum()), (float(values.min()), float(values.max())))


@dataclass(frozen=True)
class Line:
    name: str
    colour: str
    curve: Curve


@dataclass(frozen=True)
class Dot:
    x: float
    """From 0 to 1."""
    y: float
    kind: str
    """Its class in the style sheet."""
    label: str
    marked: bool = False


@dataclass(frozen=True)
class _Scale:
    """A linear map from the values `low` to `high` onto the pixels `start` to `end`."""

    low: float
    high: float
    start: float
    end: float

    def __call__(self, values: Array | float) -> Array:
        return self.start + (np.asarray(values) - self.low) / (self.high - self.low) * (self.end - self.start)

    def ticks(self, most: int) -> list[tuple[float, str]]:
        """Return up to about `most` round values, each as its position and its label."""
        rough = (self.high - self.low) / most
        power = 10.0 ** math.floor(math.log10(rough))
        step = next(power * multiple for multiple in (1, 2, 5, 10) if power * multiple >= rough)
        values = [
            step * multiple
            for multiple in range(math.ceil(self.low / step), math.floor(self.high / step) + 1)
        ]
        return [(round(float(self(value)), 1), _short(value)) for value in values]


def colour(index: int) -> str:
    return _COLOURS[index] if index < len(_COLOURS) else f"hsl({index * 137.5 % 360:.0f} 55% 48%)"


def trace_of(values: Array) -> Curve:
    """Return a signal against its steps. A long one keeps the lowest and the highest of each stretch."""
    steps = np.flatnonzero(np.isfinite(values))
    if len(steps) > _MOST_TRACE_POINTS:
        stretches = np.array_split(steps, _MOST_TRACE_POINTS // 2)
        steps = np.unique([own[[values[own].argmin(), values[own].argmax()]] for own in stretches])
    shown, no_band = values[steps].astype(float), np.full(len(steps), np.nan)
    return Curve(steps.astype(float), shown, no_band, no_band, len(steps), (shown.min(), shown.max()))


def chart(
    title: str,
    x_label: str,
    lines: Sequence[Line],
    size: tuple[int, int],
    unit: float = 1,
    limits: Sequence[float] = (),
    places: Sequence[str] = (),
) -> Markup:
    """Return an SVG chart of the lines. Their x values are divided by `unit`, or index the `places`."""
    width, height = size
    # Two seeds have a band so wide that it would flatten every line, so the seeds themselves set the scale.
    heights = [*limits, *(value for line in lines for value in line.curve.extent)]
    y = _y_scale(min(heights), max(heights), height - _BOTTOM)
    if places:
        x = _Scale(-0.3, len(places) - 0.7, _LEFT, width - _RIGHT)
        every = math.ceil(len(places) * (2 + max(map(len, places))) * _CHARACTER_WIDTH / width)
        ticks = [(round(float(x(index)), 1), place) for index, place in enumerate(places)][::every]
    else:
        x = _Scale(0, max(float(line.curve.x[-1]) for line in lines) / unit or 1.0, _LEFT, width - _RIGHT)
        ticks = x.ticks(width // 65)
    parts = _axes(x, y, ticks, x_label, height)
    parts += [_drawn(line, x(line.curve.x / unit), y) for line in lines]
    for limit in limits:
        level = round(float(y(limit)), 1)
        parts.append(element("line", x1=x.start, x2=x.end, y1=level, y2=level, class_="limit"))
        parts.append(
            element("text", f"limit {limit:g}", x=x.end, y=level - 4, text_anchor="end", class_="limit")
        )
    return element("svg", *parts, viewBox=f"0 0 {width} {height}", role="img", aria_label=title)


def scatter(
    title: str,
    x_label: str,
    dots: Sequence[Dot],
    ticks: Sequence[tuple[float, str]],
    size: tuple[int, int],
    stairs: Sequence[Dot] = (),
) -> Markup:
    """Return an SVG chart of the dots, the marked ones on top, and a line that steps through `stairs`."""
    width, height = size
    x = _Scale(-0.02, 1.02, _LEFT, width - _RIGHT)
    bottom = height - (_BOTTOM if x_label else _BOTTOM // 2)
    y = _y_scale(min(dot.y for dot in dots), max(dot.y for dot in dots), bottom)
    parts = _axes(x, y, [(round(float(x(value)), 1), label) for value, label in ticks], x_label, height)
    if stairs:
        across = np.append(np.repeat([dot.x for dot in stairs], 2)[1:], 1)
        down = np.repeat([dot.y for dot in stairs], 2)
        parts.append(element("polyline", points=_points(x(across), y(down)), class_="record"))
    for dot in sorted(dots, key=lambda dot: dot.marked):
        circle = {"cx": x(dot.x).round(1), "cy": y(dot.y).round(1), "r": 4.5 if dot.marked else 3}
        parts.append(element("circle", element("title", dot.label), **circle, class_=f"dot {dot.kind}"))
    return element("svg", *parts, viewBox=f"0 0 {width} {height}", role="img", aria_label=title)


def _y_scale(low: float, high: float, bottom: int) -> _Scale:
    flat = high - low <= 1e-6 * abs(high) + 1e-30
    margin = (abs(high) / 10 or 1.0) if flat else (high - low) / 20
    return _Scale(0 if low == high == 0 else low - margin, high + margin, bottom, _TOP)


def _axes(
    x: _Scale, y: _Scale, ticks: Sequence[tuple[float, str]], x_label: str, height: int
) -> list[Markup]:
    parts = [element("line", x1=x.start, x2=x.end, y1=y.start, y2=y.start, class_="axis")]
    for position, label in y.ticks(height // 40 + 1):
        parts.append(element("line", x1=x.start, x2=x.end, y1=position, y2=position, class_="grid"))
        parts.append(element("text", label, x=x.start - 6, y=position, dy=4, text_anchor="end"))
    for position, label in ticks:
        parts.append(element("line", x1=position, x2=position, y1=y.start, y2=y.start + 4, class_="axis"))
        parts.append(element("text", label, x=position, y=y.start + 16, text_anchor="middle"))
    parts.append(element("text", x_label, x=(x.start + x.end) / 2, y=height - 4, text_anchor="middle"))
    return parts


def _drawn(line: Line, across: Array, y: _Scale) -> Markup:
    """Return one line's SVG: its band, its mean, and a dashed part where some seeds have ended."""
    curve = line.curve
    mean = y(curve.mean)
    parts = [element("title", line.name)]
    if not np.isnan(curve.low).all():
        edges = np.where(np.isnan(curve.low), curve.mean, [curve.high, curve.low])[:, : curve.complete]
        top, bottom = y(np.clip(edges, y.low, y.high))
        reach = across[: curve.complete]
        outline = f"{_points(reach, top)} {_points(reach[::-1], bottom[::-1])}"
        parts.append(element("polygon", points=outline, class_="band"))
    whole, rest = slice(curve.complete), slice(max(curve.complete - 1, 0), None)
    parts.append(element("polyline", points=_points(across[whole], mean[whole])))
    if curve.complete < len(across):
        parts.append(element("polyline", points=_points(across[rest], mean[rest]), class_="fewer"))
    if len(across) <= _MOST_DOTS:
        dots = zip(across.round(1), mean.round(1), strict=True)
        parts += [element("circle", cx=cx, cy=cy, r=2.2) for cx, cy in dots]
    return element("g", *parts, class_="curve", color=line.colour)


def _points(across: Array, down: Array) -> str:
    return " ".join(f"{x:.1f},{y:.1f}" for x, y in zip(across, down, strict=True))


def _short(value: float) -> str:
    """Format a number with the suffix k, M or G."""
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if size <= abs(value) < 1e12:
            return f"{value / size:g}{suffix}"
    return f"{value:g}"
