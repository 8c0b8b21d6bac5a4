"""Train each task from several seeds, and report the evaluation return beside its target.

Every run is `paceline train` with no flags but the steps, the seed and those that the table shows. Its last
checkpoint is evaluated with deterministic actions. The interval is Student's t interval of 95% over seeds.
Runs go side by side, each sampling inline, which changes no result. It takes about 90 minutes of one core.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from scipy import stats

from benchmarks import machine, process, report
from benchmarks.workloads import COMPILED_IDS


@dataclass(frozen=True)
class Task:
    env: str
    steps: str
    seeds: int
    target: float | None
    flags: tuple[str, ...] = ()
    episodes: int = 100
    eval_env: str | None = None
    """Where the policy is evaluated, if not where it was trained."""


_SPREAD, _SPEAKER = "mpe/simple_spread-v4", "mpe/simple_speaker_listener-v4"
_EASY, _HARD = (f"popgym-PositionOnlyCartPole{level}-v0" for level in ("Easy", "Hard"))
_DOOR_KEY, _MEMORY = "MiniGrid-DoorKey-5x5-v0", "MiniGrid-MemoryS7-v0"
_GRU, _FLAT, _NO_MISSION = ("--recurrent", "gru"), ("--grid", "flat"), ("--drop-keys", "mission")
TASKS = {
    "cartpole": Task("CartPole-v1", "100k", 5, 495),
    "pendulum": Task("Pendulum-v1", "200k", 5, -180),
    "acrobot": Task("Acrobot-v1", "200k", 5, -85),
    "lander": Task("LunarLander-v3", "1M", 5, 260),
    "lander-lag": Task("LunarLander-v3", "1M", 3, None, ("--max-lag", "1")),
    "cheetah": Task("HalfCheetah-v5", "1M", 3, 2000, episodes=20),
    "cheetah-tuned": Task("HalfCheetah-v5", "1M", 3, 5000, ("--config", "examples/half_cheetah.toml"), 20),
    "hopper": Task("Hopper-v5", "1M", 3, 2400, episodes=20),
    "walker": Task("Walker2d-v5", "1M", 3, 2500, episodes=20),
    "spread-ippo": Task(_SPREAD, "400k", 3, -13, ("--algo", "ippo"), 200),
    "spread-mappo": Task(_SPREAD, "400k", 3, -13, ("--algo", "mappo"), 200),
    "spread-compiled-ippo": Task(COMPILED_IDS[_SPREAD], "400k", 3, -12, ("--algo", "ippo"), 200, _SPREAD),
    "spread-compiled-mappo": Task(COMPILED_IDS[_SPREAD], "400k", 3, -12, ("--algo", "mappo"), 200, _SPREAD),
    "speaker-listener": Task(_SPEAKER, "200k", 3, None, ("--algo", "mappo"), 200),
    "tictactoe": Task("classic/tictactoe-v3", "300k", 3, None, ("--self-play",), 1000),
    "popgym-gru": Task(_EASY, "150k", 3, 0.98, _GRU),
    "popgym-mlp": Task(_EASY, "150k", 3, None),
    "popgym-hard-gru": Task(_HARD, "300k", 3, 0.98, _GRU),
    "popgym-hard-mlp": Task(_HARD, "300k", 3, None),
    "door-key": Task(_DOOR_KEY, "50k", 3, 0.9, _NO_MISSION),
    "door-key-flat": Task(_DOOR_KEY, "50k", 3, None, _NO_MISSION + _FLAT),
    "memory": Task(_MEMORY, "500k", 3, 0.9, _NO_MISSION + _GRU),
    "memory-flat": Task(_MEMORY, "500k", 3, None, _NO_MISSION + _FLAT),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--tasks", nargs="+", choices=TASKS, default=list(TASKS), metavar="NAME", help=", ".join(TASKS)
    )
    parser.add_argument("--jobs", type=int, default=machine.CORES, help="runs side by side (%(default)s)")
    parser.add_argument("--runs", type=Path, metavar="DIR", help="keep the runs here, and go on from them")


def run(args: argparse.Namespace) -> list[dict]:
    jobs = [(name, seed) for name in args.tasks for seed in range(TASKS[name].seeds)]
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(args.jobs) as pool:
        runs = list(pool.map(lambda job: _train(*job, (args.runs or Path(scratch)).resolve()), jobs))
    header = ["environment", "flags", "steps", "seeds", "return", "each seed", "random play", "target"]
    rows = [_row(TASKS[name], report.select(runs, task=name)) for name in args.tasks]
    report.print_table("Mean evaluation return, with its 95% interval.", header, rows)
    for each in runs:
        if "losses" in each:
            print("{task}, seed {seed}: {wins} wins, {draws} draws and {losses} losses.".format(**each))
    return runs


def _train(name: str, seed: int, folder: Path) -> dict:
    task, out = TASKS[name], folder / name / f"seed-{seed}"
    start = ["train", task.env, "--steps", task.steps, "--seed", seed, "--out", out, *task.flags]
    _paceline(*(["resume", out] if out.exists() else start), "--workers", 0, "--json")
    opponent = ["--opponent", "random"] if "--self-play" in task.flags else []
    env = ["--env", task.eval_env] if task.eval_env else []
    result = _paceline("eval", out, *env, "--episodes", task.episodes, *opponent, "--json")
    print(f"{name}, seed {seed}: {result['mean_return']:.1f}", file=sys.stderr)
    return result | {"task": name, "seed": seed}


def _paceline(*arguments: object) -> dict:
    command = [sys.executable, "-m", "paceline", *map(str, arguments)]
    done = subprocess.run(command, cwd=process.ROOT, capture_output=True, text=True, check=False)
    if done.returncode:
        raise process.RunError(f"`{' '.join(command)}` failed:\n{done.stderr[-3000:]}")
    return json.loads(done.stdout)


def _without_mission(name: str) -> object:
    import gymnasium

    return gymnasium.wrappers.FilterObservation(gymnasium.make(f"minigrid:{name}"), ["direction", "image"])


def _row(task: Task, runs: list[dict]) -> list[str]:
    import paceline

    returns = [each["mean_return"] for each in runs]
    margin = stats.t.ppf(0.975, len(returns) - 1) * stats.sem(returns)
    env = partial(_without_mission, task.env) if "mission" in task.flags else task.eval_env or task.env
    chance = paceline.evaluate("random", env, task.episodes).mean_return
    form = ",.0f" if abs(returns[0]) >= 50 else ".2f"
    return [
        f"{task.env}, evaluated on {task.eval_env}" if task.eval_env else task.env,
        f"`{' '.join(task.flags)}`" if task.flags else "",
        task.steps,
        str(len(returns)),
        f"{statistics.mean(returns):{form}} ± {margin:{form}}",
        "; ".join(format(each, form) for each in returns),
        format(chance, form),
        "" if task.target is None else f"{task.target:,}",
    ]
