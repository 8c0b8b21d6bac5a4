"""A board on which only the neighbourhood matters, in any size and in three encodings."""

import numpy as np
from gymnasium.spaces import Box, Discrete

import paceline

_EMPTY, _PLAYER, _FOOD, _POISON = range(4)
_MOVES = ((-1, 0), (1, 0), (0, -1), (0, 1))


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
