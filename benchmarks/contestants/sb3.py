"""Stable-Baselines3.

Its subprocess vector environment starts a process for each environment and sends every step through a pipe.
On two cores that halves its speed on lander and costs four fifths of it on wide, so the environments stay in
the main process. Minibatches of 64 rows get one PyTorch thread, since a second brings no steady gain and
loses much when anything else wants a core. Minibatches of 2,048 rows get every core, for a small gain.
"""

import torch
from sb3_contrib import RecurrentPPO
from stable_baselines3 import PPO, SAC

from benchmarks import frames  # noqa: F401 (registers its environment)
from benchmarks.contestants import baselines
from benchmarks.stopwatch import Stopwatch
from benchmarks.workloads import FRAMES_ID, RECURRENT_SIZE, Workload


def train(workload: Workload, stopwatch: Stopwatch, *, threads: int, subprocesses: bool = False) -> None:
    torch.set_num_threads(threads)
    if workload.sac_hidden:
        baselines.learn_sac(SAC, workload, stopwatch)
        return
    ppo, network = PPO, {}
    if workload.recurrent:
        ppo, network = RecurrentPPO, {"policy": "MlpLstmPolicy", "lstm_hidden_size": RECURRENT_SIZE}
    elif workload.env_id == FRAMES_ID:
        network = {"policy": "CnnPolicy"}
    baselines.learn(ppo, torch.nn.Tanh, workload, stopwatch, subprocesses, **network)
