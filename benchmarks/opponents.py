"""Scripted players of Connect Four and tic-tac-toe, as functions of PettingZoo's observations.

Each chooses at random among its best moves, from a generator with a fixed seed, so its games differ.
"""

from functools import cache

import numba
import numpy as np

_ROWS, _COLUMNS = 6, 7
_WIN = 10**6
_LINE_WORTH = np.array([0, 1, 10, 50, 0])  # Of a line that is still open, by the discs in it.
_random = np.random.default_rng(0)


def _lines() -> np.ndarray:
    """The cells of each way to get four in a line."""
    return np.array(
        [
            [(row + step * down) * _COLUMNS + column + step * right for step in range(4)]
            for row in range(_ROWS)
            for column in range(_COLUMNS)
            for down, right in ((0, 1), (1, 0), (1, 1), (1, -1))
            if row + 3 * down < _ROWS and 0 <= column + 3 * right < _COLUMNS
        ]
    )


_LINES = _lines()


@numba.njit(cache=True)
def _open_lines(board: np.ndarray) -> int:
    """The worth of a board to the player whose discs are 1, or ±`_WIN` if someone has four in a line."""
    worth = 0
    for line in _LINES:
        own = other = 0
        for cell in line:
            own += board[cell] == 1
            other += board[cell] == -1
        if own == 4 or other == 4:
            return _WIN if own == 4 else -_WIN
        worth += _LINE_WORTH[own] * (other == 0) - _LINE_WORTH[other] * (own == 0)
    return worth


@numba.njit("i8(i1[:], i8, i8, i8)", cache=True)
def _worth_of_move(board: np.ndarray, column: int, player: int, depth: int) -> int:
    """Negamax, for `player`. `depth` counts this move. A sooner win is worth more."""
    cell = (_ROWS - 1) * _COLUMNS + column
    while board[cell]:
        cell -= _COLUMNS
    board[cell] = player
    worth = player * _open_lines(board)
    if worth == _WIN:
        worth += depth
    elif depth > 1 and not board[:_COLUMNS].all():
        reply = -2 * _WIN
        for answer in range(_COLUMNS):
            if not board[answer]:
                reply = max(reply, _worth_of_move(board, answer, -player, depth - 1))
        worth = -reply
    board[cell] = 0
    return worth


def _board(observation: dict) -> np.ndarray:
    planes = observation["observation"].astype(np.int8)
    return (planes[..., 0] - planes[..., 1]).ravel()


def _among_best(worths: dict[int, float]) -> int:
    return int(_random.choice([move for move, worth in worths.items() if worth == max(worths.values())]))


def win_or_block(observation: dict) -> int:
    """Wins if it can, blocks if it must, and else plays at random."""
    board = _board(observation)
    return _among_best(
        {
            column: 2 * (_worth_of_move(board, column, 1, 1) > _WIN)
            + (_worth_of_move(board, column, -1, 1) > _WIN)
            for column in np.flatnonzero(observation["action_mask"])
        }
    )


def minimax(observation: dict, depth: int) -> int:
    """It looks `depth` moves ahead, and there counts open lines. Its first move is random."""
    board, legal = _board(observation), np.flatnonzero(observation["action_mask"])
    if np.count_nonzero(board) < 2:  # Otherwise a deterministic policy would meet the same few games.
        return int(_random.choice(legal))
    return _among_best({column: _worth_of_move(board, column, 1, depth) for column in legal})


def minimax_2(observation: dict) -> int:
    return minimax(observation, 2)


def minimax_4(observation: dict) -> int:
    return minimax(observation, 4)


_THREES = [(0, 1, 2), (3, 4, 5), (6, 7, 8), (0, 3, 6), (1, 4, 7), (2, 5, 8), (0, 4, 8), (2, 4, 6)]


@cache
def _outcome_of_mark(board: tuple[int, ...], cell: int) -> int:
    """1, 0 or -1 for the player who marks this cell, if both play perfectly."""
    board = (*board[:cell], 1, *board[cell + 1 :])
    if any(all(board[each] == 1 for each in three) for three in _THREES):
        return 1
    turned = tuple(-mark for mark in board)
    return -max((_outcome_of_mark(turned, each) for each in range(9) if not board[each]), default=0)


def perfect_tictactoe(observation: dict) -> int:
    board = tuple(_board(observation).tolist())
    return _among_best({cell: _outcome_of_mark(board, cell) for cell in range(9) if not board[cell]})
