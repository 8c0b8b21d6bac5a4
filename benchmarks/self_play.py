"""Train by self-play with no flags but the steps, and play the result against scripts that it never met.

connect-four: paceline/ConnectFour-v0, timed with all cores, and then played on PettingZoo's own game.
tictactoe: PettingZoo's game. Play is deterministic, with sides in turn. A score is wins plus half the draws.
benchmarks/opponents.py has the scripts.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks import options, report
from benchmarks.process import measure

_SCRIPTS = "benchmarks.opponents"
_GAMES = {
    "connect-four": (
        ("paceline/ConnectFour-v0", "classic/connect_four-v3", "12M"),
        [f"{_SCRIPTS}:{name}" for name in ("win_or_block", "minimax_2", "minimax_4")],
    ),
    "tictactoe": (
        ("classic/tictactoe-v3", "classic/tictactoe-v3", "1M"),
        ["random", f"{_SCRIPTS}:perfect_tictactoe"],
    ),
}
_TRAIN = [sys.executable, "-m", "paceline", "train", "--self-play"]
_EPISODES, _TIMEOUT_S = 1000, 7200


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_parts(parser, *_GAMES)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0], metavar="N", help="a run for each (0)")
    parser.add_argument("--steps", metavar="N", help="replaces that of each game")
    parser.add_argument("--runs", type=Path, metavar="DIR", help="keep the runs here")


def run(args: argparse.Namespace) -> list[dict]:
    with tempfile.TemporaryDirectory() as scratch:
        home = (args.runs or Path(scratch)).resolve()
        matches = [
            each for part in args.parts for seed in args.seeds for each in _play(part, seed, args.steps, home)
        ]
    columns = ("game", "seed", "steps", "seconds", "opponent", "score", "wins", "draws", "losses")
    rows = [[str(each[name]) for name in columns] for each in matches]
    report.print_table(f"{_EPISODES:,} games against each opponent.", list(columns), rows)
    return matches


def _play(game: str, seed: int, steps: str | None, home: Path) -> list[dict]:
    import paceline

    (env, eval_env, usual_steps), opponents = _GAMES[game]
    out, steps = home / f"{game}-{seed}", steps or usual_steps
    with tempfile.TemporaryDirectory() as scratch:  # Compiles the kernels.
        measure([*_TRAIN, env, "--steps", "512", "--out", scratch])
    usage = measure([*_TRAIN, env, "--steps", steps, "--seed", str(seed), "--out", out], timeout_s=_TIMEOUT_S)
    policy, matches = paceline.load(out), []
    for opponent in opponents:
        result = paceline.evaluate(policy, eval_env, _EPISODES, opponent=opponent)
        matches.append(
            {"game": game, "seed": seed, "steps": steps, "seconds": round(usage.wall_s)}
            | {"opponent": opponent.rpartition(":")[2], "score": (result.wins + result.draws / 2) / _EPISODES}
            | {name: getattr(result, name) for name in ("wins", "draws", "losses")}
        )
    return matches
