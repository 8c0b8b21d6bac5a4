"""Which parameters and compiled functions each environment of a batch runs with."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np

from paceline.envs.compiled.comparison import compare_with_python
from paceline.envs.compiled.declaration import Declaration
from paceline.envs.compiled.entries import ENTRY, PROGRAM, ROLES, compiled_entries
from paceline.envs.compiled.params import Params, as_struct, same_params, with_options
from paceline.jit.structs import Struct, address_of
from paceline.spaces import Array

_MOST_COMPARED = 4


class Programs:
    """Kernels hold addresses only, so this keeps the parameters alive while an episode may use them."""

    def __init__(self, declaration: Declaration, params: Sequence[Params], time_limit: int | None) -> None:
        self.current, self.upcoming = np.zeros((2, len(params)), PROGRAM)
        self._declaration = declaration
        self._distinct: list[Params] = []
        self._kind_of_env = np.zeros(len(params), np.int64)
        for env, own in enumerate(params):
            if not self._distinct or not same_params(own, self._distinct[-1]):
                self._distinct.append(own)
            self._kind_of_env[env] = len(self._distinct) - 1
        self._entries: dict[type[Struct], dict[str, Any]] = {}
        self._structs: dict[int, Struct] = {}
        self._build(None)
        cases = [(each, self._entries[type(as_struct(each))]) for each in self._distinct[:_MOST_COMPARED]]
        compare_with_python(declaration, cases, time_limit)

    def follow(self, envs: Array | slice, options: dict[str, Any] | None) -> None:
        """Give these environments' next episodes the parameters that the reset options make."""
        if not _same_options(options, self._options):
            self._build(options)
        self.upcoming[envs] = self._by_kind[self._kind_of_env[envs]]

    def _build(self, options: dict[str, Any] | None) -> None:
        in_use = {*self.current["params"].tolist(), *self.upcoming["params"].tolist()}
        structs = [as_struct(with_options(params, options)) for params in self._distinct]
        for kind in set(map(type, structs)) - self._entries.keys():
            self._entries[kind] = compiled_entries(self._declaration, kind)
        addresses = {
            kind: [ENTRY.address_of(entries[role]) if role in entries else 0 for role in ROLES]
            for kind, entries in self._entries.items()
        }
        self._by_kind = np.array([(address_of(each), *addresses[type(each)]) for each in structs], PROGRAM)
        self._structs = {address: each for address, each in self._structs.items() if address in in_use}
        self._structs |= {address_of(each): each for each in structs}
        self._options = copy.deepcopy(options)


def _same_options(first: dict[str, Any] | None, second: dict[str, Any] | None) -> bool:
    if not first or not second:
        return not first and not second
    return first.keys() == second.keys() and all(np.array_equal(first[name], second[name]) for name in first)
