"""What a check has found."""

import traceback
from dataclasses import dataclass
from pathlib import Path

from paceline.errors import PacelineError, logger

_PACKAGE = Path(__file__).parents[1]


@dataclass(frozen=True)
class Finding:
    level: str
    """An "error" would stop training. With a "warning" it would run, but worse than it could."""
    kind: str
    message: str


class Findings(dict[str, Finding]):
    """The first finding of each kind."""

    ruled_out: frozenset[str] = frozenset()
    """The kinds of warning that an earlier check has shown to be false."""
    env_was_made = False
    """Whether the checks got that far. An earlier error is about the name or the arguments."""

    def warn(self, kind: str, message: str) -> None:
        if kind not in self.ruled_out:
            self.setdefault(kind, Finding("warning", kind, message))

    def log(self) -> None:
        for finding in self.values():
            logger.warning(finding.message)

    def fail(self, error: Exception) -> None:
        kind = "unusable" if isinstance(error, PacelineError) else "exception"
        self.setdefault(
            kind, Finding("error", kind, " ".join([described(error), *getattr(error, "__notes__", ())]))
        )


def described(error: BaseException) -> str:
    """Describe an error. One that is not Paceline's includes where it was raised."""
    if isinstance(error, PacelineError):
        return str(error)
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [each for each in frames if _PACKAGE not in Path(each.filename).parents]
    own = [each for each in theirs if "site-packages" not in each.filename]
    frame = (own or theirs or frames)[-1]
    place = f"{frame.name}() raised {error!r} at {frame.filename}:{frame.lineno}"
    return f"{place}." if str(error) else f"{place}: {frame.line}"
