"""Numbers as a reader wants them."""

NOTHING = "–"


def rounded(value: float | None) -> str:
    if value is None:
        return NOTHING
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.4g}"


def time_unit(seconds: float) -> tuple[str, int]:
    """The unit that suits this much time, and its length in seconds."""
    if seconds < 300:
        return "s", 1
    return ("min", 60) if seconds < 3 * 3600 else ("h", 3600)


def duration(seconds: float) -> str:
    unit, size = time_unit(seconds)
    return f"{seconds / size:.1f} {unit}"
