"""A program that trains a run to its end in one process after another, stopping each at a random moment.

    python -m tests.runs.killer CASE FOLDER SIGNAL STOPS [WORKERS...]

It prints each process's exit status and the version that it left. Moments are counted in function calls,
so nothing here depends on the machine's speed.
"""

import os
import random
import signal
import sys
import traceback
from pathlib import Path

import paceline
from tests.games import Crowd, Nim, TurnCrowd, tiny, trained

UPDATES = 24
REPLAY = {"replay_size": 300, "learning_starts": 40, "updates_per_step": 0.3, "value_bins": 5, "epochs": None}
CASES = {
    "one agent": ("CartPole-v1", {"eval_every": 100, "eval_episodes": 1}, None),
    "curriculum": ("Pendulum-v1", {"horizon": 17}, "x_init"),
    "parallel": (Crowd, {"team_reward": True, "frozen": {"boss": "random"}}, "bonus"),
    "turns": (TurnCrowd, {"algo": "mappo", "agent_identity": True}, None),
    "self-play": (Nim, {"self_play": True, "pool_size": 3, "pool_every": 2}, None),
    "sac": ("Pendulum-v1", {"algo": "sac", "horizon": 17, "critic_hidden": (4,)} | REPLAY, "x_init"),
    "dqn": (TurnCrowd, {"algo": "dqn", "eval_every": 100, "eval_episodes": 1} | REPLAY, None),
}
FILE_CALLS = {"open", "write", "fsync", "replace", "unlink"}


class Curriculum(paceline.Callback):
    def __init__(self, option):
        self.option = option

    def on_update(self, trainer, metrics):
        if self.option and trainer.version % 3 == 0:
            trainer.set_reset_options({self.option: trainer.version / 10})


class Killer(paceline.Callback):
    """After that many updates and then that many calls, of any name or of `names`, it sends the signal."""

    def __init__(self, number, updates, calls, names):
        self.number, self.updates, self.calls, self.names = number, updates + 1, calls, names
        self.on_update()

    def on_update(self, *_):
        self.updates -= 1
        if self.updates == 0:
            sys.setprofile(self.count)

    def count(self, frame, event, function):
        self.calls -= event == "c_call" and (self.names is None or function.__name__ in self.names)
        if self.calls < 0:
            sys.setprofile(None)
            os.kill(os.getpid(), self.number)


def train(case, folder, *callbacks, **workers):
    env, settings, option = CASES[case]
    callbacks = [Curriculum(option), *callbacks]
    if any(folder.glob("checkpoints/*.safetensors")):
        with paceline.Trainer.resume(folder, env, callbacks=callbacks, **workers) as trainer:
            trainer.train()
    else:
        config = tiny(UPDATES, checkpoint_every=50, keep_checkpoints=2, **settings | workers)
        trained(env, config, folder, callbacks=callbacks)


def main(case, folder, signal_name, stops, *workers):
    folder, generator = Path(folder), random.Random(case + signal_name)
    env, settings, _ = CASES[case]
    trained(env, tiny(1, **settings))  # The forks inherit the loaded kernels.
    for life in range(int(stops) + 1):
        calls, names = (16, FILE_CALLS) if life % 2 else (3000, None)
        updates = UPDATES + 1 if life == int(stops) else generator.randint(3, 4) * (life % 3 < 2)
        moment, kind = (updates, generator.randrange(calls), names), workers[life % len(workers)]
        if not (child := os.fork()):
            try:
                killer = Killer(signal.Signals[signal_name], *moment)
                train(case, folder, killer, workers=int(kind[0]), worker_kind=kind[1:] or "thread")
            except (KeyboardInterrupt, SystemExit):
                os._exit(2)
            except Exception:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        print(status, max((int(path.stem) for path in folder.glob("checkpoints/0*")), default=0), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
