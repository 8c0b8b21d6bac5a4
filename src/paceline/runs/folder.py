"""Reading a run folder, which is safe at any time, even while it is being written."""

import json
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from paceline import serialization
from paceline.errors import InputError, logger
from paceline.policy.metadata import SUFFIX, is_policy
from paceline.runs import migrate
from paceline.runs.rated import LEVELS, rated_versions, with_rated_snapshots
from paceline.serialization import DamagedError

Which = str | int | None
"""`latest`, `best`, a version, or None for the one that ships."""

EVENT_SUFFIX = ".paceline"


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        if not isinstance(path, str | os.PathLike):
            raise InputError(f"A run folder is a path, not {path!r:.60}.")
        self.path = Path(path).expanduser()
        self.about_file = self.path / "run.json"
        self.config_file = self.path / "config.toml"
        self.metrics_file = self.path / "metrics.jsonl"
        self.checkpoints = self.path / "checkpoints"
        self.best_file = self.checkpoints / "best.safetensors"
        self.replay = self.path / "replay"
        self.search_file = self.path / "search.json"
        self.lock_file = self.path / ".lock"
        self.tensorboard = self.path / "tensorboard"

    @property
    def exists(self) -> bool:
        return self.about_file.exists() or bool(self.versions())

    def about(self) -> dict[str, Any]:
        """Return the format, the environment's name and the latest version. Empty if run.json is damaged."""
        if not self.path.exists():
            kind = "file" if self.path.suffix.lower() == SUFFIX else "run folder"
            raise InputError(f"There is no {kind} {self.path}.")
        if self.path.is_file():
            raise InputError(f"{self.path} is a file, and this needs a run folder.")
        if not self.exists:
            seeds = ", ".join(each.path.name for each in self.seed_runs())
            hint = f"Name one of its runs: {seeds}." if seeds else "It has no run.json and no checkpoints."
            if self.search_file.exists():
                hint = (
                    "It holds a search, which keeps no policies. Train one with --config and its best.toml."
                )
            raise InputError(f"{self.path} is not a run folder. {hint}")
        try:
            about = dict(json.loads(self.about_file.read_bytes()))
        except (OSError, TypeError, ValueError):
            return {}
        serialization.check_format(about.get("format"), self.path)
        return about

    def seed_runs(self) -> list["RunFolder"]:
        """Return the runs `seed-N` in this folder, by seed."""
        paths = [path for path in self.path.glob("seed-*") if path.name[5:].isdecimal()]
        runs = [RunFolder(path) for path in sorted(paths, key=lambda path: int(path.name[5:]))]
        return [run for run in runs if run.exists]

    def runs(self) -> list["RunFolder"]:
        """Return this run, or the runs of several seeds that this folder holds."""
        if not self.exists and (seeds := self.seed_runs()):
            return seeds
        self.about()
        return [self]

    def checkpoint_file(self, version: int) -> Path:
        return self.checkpoints / f"{version:08d}.safetensors"

    def versions(self) -> list[int]:
        """Return the versions that have a checkpoint, oldest first."""
        numbered = [path for path in self.checkpoints.glob("*.safetensors") if path.stem.isdecimal()]
        return sorted(int(path.stem) for path in numbered if path == self.checkpoint_file(int(path.stem)))

    def event_files(self) -> list[Path]:
        """Return the TensorBoard event files that Paceline wrote."""
        return list(self.tensorboard.glob(f"events.out.tfevents.*{EVENT_SUFFIX}"))

    def read(self, which: Which = "latest") -> dict[str, Any]:
        """Read a checkpoint. It is an error if that one is damaged or missing."""
        self.about()
        if which in (None, "latest"):
            latest = self._read_latest()
            ships_best = which is None and latest["default"] == "best" and self.best_file.exists()
            return _read_whole_run(self.best_file) if ships_best else latest
        if which == "best":
            if not self.best_file.exists():
                raise InputError(
                    f"{self.path} has no best checkpoint. That needs evaluation during training or at its "
                    "end, or with a cost_limit a version that met it."
                )
            return _read_whole_run(self.best_file)
        assert which is not None
        if which not in LEVELS:
            if not str(which).isdecimal():
                raise InputError(
                    f"checkpoint must be latest, best or a version, not {which!r}. "
                    "Self-play also has easy, medium and hard."
                )
            if int(which) in self.versions():
                data = self._read_version(int(which))
                return _acting_like(data, self.newest_intact()[0])
            if self.best_file.exists() and (best := _read_whole_run(self.best_file))["version"] == int(which):
                return best
        latest = self._read_latest()
        if rated := with_rated_snapshots(latest, which, self.path):
            return _acting_like(rated, latest)
        versions = sorted({*self.versions(), *rated_versions(latest)})
        raise InputError(f"{self.path} has no checkpoint of version {which}. It has {versions}.")

    def metrics(self) -> list[dict[str, Any]]:
        """Return the complete lines of metrics.jsonl."""
        content = self.metrics_file.read_bytes() if self.metrics_file.exists() else b""
        lines = []
        for line in content.splitlines():
            try:
                metrics = json.loads(line)
            except ValueError:
                continue
            if isinstance(metrics, dict) and isinstance(metrics.get("version"), int):
                lines.append(metrics)
        return lines

    def _read_version(self, version: int) -> dict[str, Any]:
        data = _read_whole_run(self.checkpoint_file(version))
        if data["version"] != version:
            raise DamagedError(
                f"{self.checkpoint_file(version)} is misnamed: it holds version {data['version']}."
            )
        return data

    def read_newest_intact(self) -> dict[str, Any]:
        """Read the checkpoint that a resume starts from. It warns of newer ones that are damaged."""
        data, damage = self.newest_intact()
        if damage:
            logger.warning(f"{' '.join(damage.values())} Using version {data['version']} instead.")
        return data

    def _read_latest(self) -> dict[str, Any]:
        data, damage = self.newest_intact()
        if damage:
            intact = "best" if data["version"] in damage else data["version"]
            raise DamagedError(
                f"{' '.join(damage.values())} Resume the run, or name its last intact checkpoint, as in "
                f"{self.path}@{intact}."
            )
        return data

    def newest_intact(self) -> tuple[dict[str, Any], dict[int, str]]:
        """Return the newest checkpoint that can be read, `best` included, and the faults of newer ones."""
        latest, versions = self.about().get("latest"), self.versions()
        damage: dict[int, str] = {}
        if isinstance(latest, int) and latest > max(versions, default=-1):
            damage[latest] = f"{self.checkpoint_file(latest)} is missing."
        intact = []
        for version in reversed(versions):
            try:
                intact.append(self._read_version(version))
                break
            except DamagedError as error:
                if self.versions() != versions:  # A trainer has pruned it meanwhile.
                    return self.newest_intact()
                damage[version] = str(error)
        with suppress(DamagedError):  # After a kill, the best may be newer than all the others.
            intact.append(_read_whole_run(self.best_file))
        if not intact:
            raise InputError(" ".join([f"{self.path} has no usable checkpoint.", *damage.values()]))
        newest = max(intact, key=lambda data: data["version"])
        return newest, {version: text for version, text in damage.items() if version >= newest["version"]}


def _acting_like(data: dict[str, Any], latest: dict[str, Any]) -> dict[str, Any]:
    """Make an earlier version sample, if the final evaluation found that the run's policies should."""
    for name, policy in latest["policies"].items():
        if policy["snapshot"]["stochastic"] and name in data["policies"]:
            data["policies"][name]["snapshot"]["stochastic"] = True
    return data


def _read_whole_run(file: Path) -> dict[str, Any]:
    data = migrate.checkpoint(serialization.read(file))
    if is_policy(data):
        raise DamagedError(f"{file} is a policy file, not a checkpoint.")
    return data


Key = tuple[str, ...]
"""The path to a number in a line of metrics, such as ("kl",) or ("policies", "player", "kl")."""


def scalars(line: Mapping[str, Any], parents: Key = ()) -> Iterator[tuple[Key, float]]:
    """Yield every finite number in a line of metrics, with its path."""
    for name, value in line.items():
        if isinstance(value, Mapping):
            yield from scalars(value, (*parents, name))
        elif isinstance(value, int | float) and math.isfinite(value):
            yield (*parents, name), value


def flat(line: Mapping[str, Any]) -> dict[str, float]:
    """Return every finite number in a line of metrics, under a name such as "policies/player/kl"."""
    return {"/".join(key): value for key, value in scalars(line)}
