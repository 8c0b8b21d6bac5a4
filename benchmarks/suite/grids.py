"""Tables of integer magnitudes, and boards on which a pattern matters wherever it lies."""

import numpy as np
from gymnasium.spaces import Box, Discrete

import paceline

_EMPTY, _PLAYER, _FOOD, _POISON = range(4)
_MOVES = ((-1, 0), (1, 0), (0, -1), (0, 1))
_SUPPLIERS, _WAFER = 6, 10


class Quotes(paceline.CompiledEnv):
    """Six suppliers quote whole prices for six parts. Buy the first two from one, and keep the saving."""

    observation_space = Box(0, 200, (_SUPPLIERS, _SUPPLIERS), np.int32)
    action_space = Discrete(_SUPPLIERS)
    time_limit = 20
    state_dtype = (("quotes", "i4", (_SUPPLIERS, _SUPPLIERS)),)

    @staticmethod
    def start(state, params, rng):
        _fill(state["quotes"], 201, rng)

    @staticmethod
    def advance(state, params, action, rng):
        paid = state["quotes"][action, 0] + state["quotes"][action, 1]
        _fill(state["quotes"], 201, rng)
        return 2 - paid / 100, False

    @staticmethod
    def observe(state, params, out):
        out[:] = state["quotes"]


class Queues(paceline.CompiledEnv):
    """Parcels pile up in the bays of five aisles, up to 30 in each. Clear an aisle, and earn its parcels."""

    observation_space = Box(0, 30, (5, 5), np.int16)
    action_space = Discrete(5)
    time_limit = 50
    state_dtype = (("parcels", "i2", (5, 5)),)

    @staticmethod
    def start(state, params, rng):
        _fill(state["parcels"], 10, rng)

    @staticmethod
    def advance(state, params, action, rng):
        parcels = state["parcels"]
        cleared = parcels[action].sum()
        parcels[action] = 0
        for _ in range(3):
            aisle, bay = rng.integers(5), rng.integers(5)
            parcels[aisle, bay] = min(parcels[aisle, bay] + rng.integers(16), 30)
        return 0.1 * cleared - 0.02 * parcels.sum(), False

    @staticmethod
    def observe(state, params, out):
        out[:] = state["parcels"]


def _fill(table, values, rng):
    for row in range(len(table)):
        for column in range(table.shape[1]):
            table[row, column] = rng.integers(values)


class Wafer(paceline.CompiledEnv):
    """Among specks of three kinds lies a scratch of three cells. Say whether it runs across or down."""

    observation_space = Box(0, 3, (_WAFER, _WAFER), np.int8)
    action_space = Discrete(2)
    time_limit = 1
    state_dtype = (("cells", "i1", (_WAFER, _WAFER)), ("down", "i4"))

    @staticmethod
    def start(state, params, rng):
        for _ in range(20):
            state["cells"][rng.integers(_WAFER), rng.integers(_WAFER)] = rng.integers(1, 4)
        down, row, column = rng.integers(2), rng.integers(1, _WAFER - 1), rng.integers(1, _WAFER - 1)
        for step in range(-1, 2):
            state["cells"][row + step * down, column + step * (1 - down)] = 2
        state["down"] = down

    @staticmethod
    def advance(state, params, action, rng):
        return 1.0 * (action == state["down"]), True

    @staticmethod
    def observe(state, params, out):
        out[:] = state["cells"]


def _place(board, thing, rng):
    side = len(board)
    cell = rng.integers(side * side)
    while board[cell // side, cell % side] != _EMPTY:
        cell = rng.integers(side * side)
    board[cell // side, cell % side] = thing
    return cell // side, cell % side


class Forage(paceline.CompiledEnv):
    """An eighth of the cells hold food (+1), and as many poison (−1). What is eaten appears elsewhere.

    `encoding` is "codes" for one integer a cell, "planes" for three planes of 0 and 1, or "floats" for those
    planes as float32.
    """

    action_space = Discrete(len(_MOVES))
    time_limit = 40

    def __init__(self, side=7, encoding="planes"):
        self.state_dtype = [("board", "i1", (side, side)), ("row", "i4"), ("column", "i4")]
        self.observation_space = {
            "codes": Box(_EMPTY, _POISON, (side, side, 1), np.int8),
            "planes": Box(0, 1, (side, side, 3), np.int8),
            "floats": Box(0, 1, (side, side, 3), np.float32),
        }[encoding]
        super().__init__(side=side)

    @staticmethod
    def start(state, params, rng):
        state["row"], state["column"] = _place(state["board"], _PLAYER, rng)
        for _ in range(params.side**2 // 8):
            _place(state["board"], _FOOD, rng)
            _place(state["board"], _POISON, rng)

    @staticmethod
    def advance(state, params, action, rng):
        board, (down, right) = state["board"], _MOVES[action]
        board[state["row"], state["column"]] = _EMPTY
        state["row"] = min(max(state["row"] + down, 0), params.side - 1)
        state["column"] = min(max(state["column"] + right, 0), params.side - 1)
        eaten = board[state["row"], state["column"]]
        board[state["row"], state["column"]] = _PLAYER
        if eaten == _EMPTY:
            return 0.0, False
        _place(board, eaten, rng)
        return (1.0 if eaten == _FOOD else -1.0), False

    @staticmethod
    def observe(state, params, out):
        for row in range(params.side):
            for column in range(params.side):
                thing = state["board"][row, column]
                if out.shape[2] == 1:
                    out[row, column, 0] = thing
                elif thing != _EMPTY:
                    out[row, column, thing - 1] = 1
