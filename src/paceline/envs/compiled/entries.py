"""An environment's functions behind one signature, so that one cached kernel can step any environment.

Each entry takes the addresses of the state and the parameters, an agent's index, the address of its input
or output, and a `Scratch`. It only gives those addresses their types, and calls the user's function.
"""

import hashlib
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types

from paceline.envs.compiled import checks
from paceline.envs.compiled.arguments import METHODS, Rng, record_at
from paceline.envs.compiled.declaration import Declaration, Form, as_terminated
from paceline.envs.compiled.user_code import UserCode
from paceline.errors import logger
from paceline.jit import inlined, kernel, subroutine
from paceline.jit.cache import fingerprint
from paceline.jit.intrinsics import Callee
from paceline.jit.structs import Doubles, Flags, Struct, reader_of, type_of, view_at
from paceline.spaces import MASK_KEY

ROLES = ("start", "advance", "observe", "action_mask", "global_state", "info", "turn")
PROGRAM = np.dtype([(name, "i8") for name in ("params", *ROLES)])
"""The addresses of an episode's parameters and entries. An entry that the environment lacks is 0."""


class Scratch(Struct):
    rng: Rng
    rewards: Doubles
    mask: Flags
    observation: Doubles
    """The buffer for the `out` of `observe`, in the space's own dtypes."""


def new_scratch(declaration: Declaration) -> Scratch:
    dtype, shape = declaration.observation_form
    return Scratch(
        rng=Rng(position=np.zeros(2, np.uint64)),
        rewards=np.zeros(len(declaration.agents)),
        mask=np.zeros(declaration.layout.action.logits, bool),
        observation=np.zeros(-(-np.empty(shape, dtype).nbytes // 8)),
    )


ENTRY = Callee(types.int64, *[types.int64] * 4, type_of(Scratch))
Entry = Callable[[int, int, int, int, Scratch], int]

_CONTRACTS = {
    ("advance", True): "It must return two values, the reward and whether the episode has terminated.",
    ("advance", False): "It must return whether the episode has terminated.",
    ("turn", False): "It must return an agent's index.",
}
_kernels: dict[bytes, Any] = {}
"""The compiled entries by fingerprint. They stay loaded, since batches hold their addresses."""
_as_terminated = inlined(as_terminated)


def compiled_entries(declaration: Declaration, params_class: type[Struct]) -> dict[str, Any]:
    """Compile or load a kernel for each function, for parameters of these types."""
    forms = declaration.state_dtype, declaration.observation_form, declaration.actions_form
    argument_types = f"{forms} {type_of(params_class)}"
    single = declaration.form == Form.SINGLE
    code = UserCode(argument_types, declaration.functions["advance"] if single else None)
    entries = {}
    new_scratch(declaration).rng.random()  # Python draws too, so load that kernel apart from the user's code.
    state_at, params_at = record_at(declaration.state_dtype), reader_of(params_class)
    for role, function in declaration.functions.items():
        entry = _ENTRIES[role](code.copy_of(function), state_at, params_at, declaration)
        digest = fingerprint([entry, METHODS, checks.DIGEST])
        if digest not in _kernels:
            # `__name__` names the cache's file, so an edit replaces it. The linker sees `__qualname__`.
            file = function.__globals__.get("__file__")  # None in a notebook, so sessions share the cache.
            origin = f"{file} {declaration.name} {function.__qualname__} {argument_types}"
            entry.__name__ = f"{role}-{hashlib.sha256(origin.encode(errors='replace')).hexdigest()[:12]}"
            entry.__qualname__ = f"{role}_{digest.hex()[:16]}"
            _kernels[digest] = kernel(entry)
        entries[role] = _kernels[digest]
        try:
            ENTRY.address_of(entries[role])
        except Exception as error:
            logger.debug("Numba's whole message:", exc_info=True)
            contract = _CONTRACTS.get((role, single), "")
            raise code.error(error, function, contract) from None
    return entries


def _start(start: Any, state_at: Any, params_at: Any, declaration: Declaration) -> Entry:
    def entry(state: int, params: int, agent: int, unused: int, scratch: Scratch) -> int:
        start(state_at(state), params_at(params), scratch.rng)
        return 0

    return entry


def _advance(advance: Any, state_at: Any, params_at: Any, declaration: Declaration) -> Entry:
    actions_at = view_at(*declaration.actions_form)

    def single(state: int, params: int, agent: int, actions: int, scratch: Scratch) -> int:
        reward, terminated = advance(state_at(state), params_at(params), actions_at(actions)[0], scratch.rng)
        scratch.rewards[0] = reward
        return _as_terminated(terminated)

    def parallel(state: int, params: int, agent: int, actions: int, scratch: Scratch) -> int:
        joint = actions_at(actions)
        return _as_terminated(
            advance(state_at(state), params_at(params), joint, scratch.rewards, scratch.rng)
        )

    def turns(state: int, params: int, agent: int, actions: int, scratch: Scratch) -> int:
        own = actions_at(actions)[agent]
        return _as_terminated(advance(state_at(state), params_at(params), own, scratch.rewards, scratch.rng))

    return (single, parallel, turns)[declaration.form]


def _observe(observe: Any, state_at: Any, params_at: Any, declaration: Declaration) -> Entry:
    dtype, shape = declaration.observation_form
    out_at = record_at(dtype) if dtype.names else view_at(dtype, shape)
    to_row = _row_writer(declaration)

    def single(state: int, params: int, agent: int, row: int, scratch: Scratch) -> int:
        observe(state_at(state), params_at(params), out_at(scratch.observation.ctypes.data))
        to_row(scratch.observation.ctypes.data, row, scratch.mask.ctypes.data)
        return 0

    def several(state: int, params: int, agent: int, row: int, scratch: Scratch) -> int:
        observe(state_at(state), params_at(params), agent, out_at(scratch.observation.ctypes.data))
        to_row(scratch.observation.ctypes.data, row, scratch.mask.ctypes.data)
        return 0

    return single if declaration.form == Form.SINGLE else several


def _action_mask(action_mask: Any, state_at: Any, params_at: Any, declaration: Declaration) -> Entry:
    def single(state: int, params: int, agent: int, unused: int, scratch: Scratch) -> int:
        action_mask(state_at(state), params_at(params), scratch.mask)
        return 0

    def several(state: int, params: int, agent: int, unused: int, scratch: Scratch) -> int:
        action_mask(state_at(state), params_at(params), agent, scratch.mask)
        return 0

    return single if declaration.form == Form.SINGLE else several


def _global_state(global_state: Any, state_at: Any, params_at: Any, declaration: Declaration) -> Entry:
    return _filling(global_state, state_at, params_at, view_at(np.dtype("f4"), declaration.state_shape))


def _info(info: Any, state_at: Any, params_at: Any, declaration: Declaration) -> Entry:
    return _filling(info, state_at, params_at, view_at(np.dtype("f8"), (len(declaration.info_names),)))


def _filling(fill: Any, state_at: Any, params_at: Any, out_at: Any) -> Entry:
    def entry(state: int, params: int, agent: int, out: int, scratch: Scratch) -> int:
        fill(state_at(state), params_at(params), out_at(out))
        return 0

    return entry


def _turn(turn: Any, state_at: Any, params_at: Any, declaration: Declaration) -> Entry:
    def entry(state: int, params: int, agent: int, unused: int, scratch: Scratch) -> int:
        return int(turn(state_at(state), params_at(params)))

    return entry


_ENTRIES = dict(
    zip(ROLES, (_start, _advance, _observe, _action_mask, _global_state, _info, _turn), strict=True)
)


def _row_writer(declaration: Declaration) -> Any:
    """A subroutine that copies each part of an observation to its columns of a row, or to the mask."""
    codec = declaration.layout.observation
    dtype, _ = declaration.observation_form

    def source(path: tuple[Any, ...], space: Any) -> Any:
        offset = dtype.fields[path[0]][1] if dtype.fields else 0
        return view_at(space.dtype, (math.prod(space.shape),), offset)

    writer = _write_nothing
    for part in codec.parts:
        held = np.dtype(np.uint8 if part.image else np.float32)
        target = view_at(held, (math.prod(part.shape),), 4 * part.columns.start)
        writer = _also_copying(writer, source(part.path, part.space), target, to_mask=False)
    if codec.has_mask:
        space: Any = codec.space
        target = view_at(np.dtype(bool), (declaration.layout.action.logits,))
        writer = _also_copying(writer, source((MASK_KEY,), space[MASK_KEY]), target, to_mask=True)
    return writer


@subroutine
def _write_nothing(observation: int, row: int, mask: int) -> None:
    pass


def _also_copying(others: Any, source_at: Any, target_at: Any, to_mask: bool) -> Any:
    def write(observation: int, row: int, mask: int) -> None:
        others(observation, row, mask)
        source, target = source_at(observation), target_at(mask if to_mask else row)
        for index in range(len(source)):
            target[index] = source[index]

    write.__qualname__ = f"write_{fingerprint(write).hex()[:16]}"
    return subroutine(write)
