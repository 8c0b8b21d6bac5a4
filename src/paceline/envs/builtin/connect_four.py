"""Connect Four, with the spaces and the rewards of PettingZoo's connect_four."""

from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete

from paceline.envs.compiled.agents import CompiledAECEnv

ROWS, COLUMNS = 6, 7
LINES = ((0, 1), (1, 0), (1, 1), (1, -1))


def run_length(board: Any, row: int, column: int, down: int, right: int) -> int:
    """How many discs like this one follow it in a direction."""
    disc = board[row, column]
    length = 0
    row, column = row + down, column + right
    while 0 <= row < ROWS and 0 <= column < COLUMNS and board[row, column] == disc:
        row = row + down
        column = column + right
        length = length + 1
    return length


class ConnectFour(CompiledAECEnv):
    """Drop a disc into a column. Four in a line earn 1, and the loser −1. A full column forfeits, for −1."""

    state_dtype = (("board", "i1", (ROWS, COLUMNS)), ("moves", "i4"))  # A disc is its player's index plus 1.

    def __init__(self, render_mode: str | None = None) -> None:
        super().__init__(render_mode)
        self.possible_agents = ["player_0", "player_1"]
        self.single_action_space = Discrete(COLUMNS)
        self.single_observation_space = Dict(
            {
                "observation": Box(0, 1, (ROWS, COLUMNS, 2), np.int8),
                "action_mask": Box(0, 1, (COLUMNS,), np.int8),
            }
        )

    @staticmethod
    def start(state: Any, params: Any, rng: Any) -> None:
        pass

    @staticmethod
    def turn(state: Any, params: Any) -> int:
        return state["moves"] % 2

    @staticmethod
    def advance(state: Any, params: Any, action: int, rewards: Any, rng: Any) -> bool:
        board = state["board"]
        player = state["moves"] % 2
        row = ROWS - 1
        while row >= 0 and board[row, action] != 0:
            row -= 1
        if row < 0:
            rewards[player] = -1
            return True
        board[row, action] = player + 1
        state["moves"] += 1
        for down, right in LINES:
            ahead = run_length(board, row, action, down, right)
            behind = run_length(board, row, action, -down, -right)
            if ahead + 1 + behind >= 4:
                rewards[player], rewards[1 - player] = 1, -1
                return True
        return state["moves"] == ROWS * COLUMNS

    @staticmethod
    def observe_agent(state: Any, params: Any, agent: int, out: Any) -> None:
        board = state["board"]
        for column in range(COLUMNS):
            out["action_mask"][column] = board[0, column] == 0 and state["moves"] % 2 == agent
            for row in range(ROWS):
                out["observation"][row, column, 0] = board[row, column] == agent + 1
                out["observation"][row, column, 1] = board[row, column] == 2 - agent
