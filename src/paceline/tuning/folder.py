"""Writing a search's folder: search.json after every change, and best.toml at the end."""

import dataclasses
import hashlib
import os
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from paceline.closing import Closeable
from paceline.config.settings import Tag, tagged
from paceline.errors import InputError, PacelineError
from paceline.runs.folder import RunFolder
from paceline.runs.format import parent_text
from paceline.runs.search import COMPLETE, PRUNED, Search, encode_search, read_search
from paceline.runs.settings_file import to_toml
from paceline.runs.writer import RunWriter
from paceline.serialization import write_atomically
from paceline.sharing import masked

_MAY_CHANGE = {*tagged(Tag.MACHINE), *tagged(Tag.OUTPUT)}


class SearchFolder(Closeable):
    """A search's folder, locked while it is open. `search` is the stored search, or else the new one."""

    def __init__(self, path: str | os.PathLike[str], new: Search, has_own_space: bool = True) -> None:
        folder = RunFolder(path)
        if folder.exists or folder.seed_runs():
            raise InputError(f"{folder.path} holds a run. Choose another folder for the search.")
        self.path = folder.path
        self._search_file = folder.search_file
        self._best_file = folder.path / "best.toml"
        with ExitStack() as stack:
            writer = RunWriter(path)
            stack.callback(writer.close)
            stack.enter_context(writer.in_use())
            self.search = self._continued(new, has_own_space) if os.path.lexists(folder.search_file) else new
            self._check_best_is_own()
            self._lock = stack.pop_all()

    def save(self) -> None:
        self._write(self._search_file, encode_search(self.search))

    def write_best(self, overrides: dict[str, Any], comment: str) -> None:
        """Write best.toml. It holds only given and searched settings, so the others still follow the task."""
        text = f"# {comment}\n" + to_toml(overrides)
        self._check_best_is_own()
        if (digest := _digest(text.encode())) != self.search.best_toml:
            # Delete first, so that a crash never leaves a best.toml whose hash is not the recorded one.
            self._best_file.unlink(missing_ok=True)
            self.search.best_toml = digest
        self.save()
        self._write(self._best_file, text.encode())

    def remove_best(self) -> None:
        """Delete best.toml. A search that was continued may no longer have a winner."""
        self._check_best_is_own()
        self._best_file.unlink(missing_ok=True)
        self.search.best_toml = None
        self.save()

    def close(self) -> None:
        self._lock.close()

    def _continued(self, new: Search, has_own_space: bool) -> Search:
        """Return `new` with the stored search's results. Raises InputError if the two cannot be compared."""
        old = read_search(self.path)
        if not old.ranked(COMPLETE, PRUNED):  # It has no result to lose, and its failure may be fixed now.
            return new
        if not has_own_space and old.space.keys() == new.space.keys():
            new = dataclasses.replace(new, space=old.space)  # The default ranges differ between releases.
        if difference := _difference(old, new):
            raise InputError(
                f"{self.path} holds a search with {difference}. "
                "To continue it, give what it had. To start a new one, choose another folder."
            )
        if not _keeps_to_space(old):
            raise InputError(f"{self._search_file} is damaged: a trial has settings that were not searched.")
        # Only results and ranges come from the file. All that may name code comes from this call.
        results = {name: getattr(old, name) for name in ("trials", "elapsed_s", "verdict", "best_toml")}
        return dataclasses.replace(new, **results, digests=old.digests or new.digests)

    def _check_best_is_own(self) -> None:
        """Raise InputError if there is a best.toml that this search did not write, or that was edited."""
        file = self._best_file
        is_own = file.is_file() and _digest(file.read_bytes()) == self.search.best_toml
        if os.path.lexists(file) and not is_own:
            raise InputError(f"{file} is not as a search here wrote it. Move it, and run the search again.")

    def _write(self, file: Path, content: bytes) -> None:
        try:
            write_atomically(file, content)
        except OSError as error:
            raise PacelineError(
                f"Cannot write {file}: {error.strerror}. Earlier trials are intact."
            ) from None


def _keeps_to_space(search: Search) -> bool:
    """Return whether all trials' values lie in the space. Any others could name code to run."""
    try:
        return all(
            trial.number == number
            and trial.values.keys() == search.space.keys()
            and (not number or all(trial.values[name] in values for name, values in search.space.items()))
            for number, trial in enumerate(search.trials)
        )
    except (AttributeError, TypeError):
        return False


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _difference(old: Search, new: Search) -> str | None:
    """Return a phrase for the first difference that keeps two searches from being compared, or None."""
    if old.env != new.env:
        return f"the environment {old.env}, not {new.env}"
    for kind, *tables in (("setting", old.fixed, new.fixed), ("starting value", old.start, new.start)):
        before, now = masked(tables, keep_paths=True)
        for name in before | now:
            if name not in _MAY_CHANGE and before.get(name) != now.get(name):
                had, has = (repr(table[name]) if name in table else "not given" for table in (before, now))
                return f"another {kind}: {name} was {had}, and is now {has}"
    if old.episodes != new.episodes:
        return f"{old.episodes} episodes in a score, not {new.episodes}"
    if changed := [name for name in old.space | new.space if old.space.get(name) != new.space.get(name)]:
        return f"another space, which differs in {', '.join(changed)}"
    if not _is_same_parent(old.parent or {}, new.parent or {}):
        had, has = parent_text(old.parent), parent_text(new.parent)
        return f"other first weights: init_from was {had}, and is now {has}"
    if old.code != new.code:
        return f"other arguments from Python: {', '.join(sorted({*old.code} ^ {*new.code}))}"
    if changed := [name for name, digest in old.digests.items() if new.digests.get(name, digest) != digest]:
        return f"another version of {', '.join(changed)}"
    return None


def _is_same_parent(old: Mapping[str, Any], new: Mapping[str, Any]) -> bool:
    """Compare the parents' hashes or, if the record has none, their paths and versions."""
    keys = ["sha256"] if old.get("sha256") else ["path", "version"]
    return all(old.get(key) == new.get(key) for key in keys)
