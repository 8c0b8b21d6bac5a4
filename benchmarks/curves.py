"""One timed learning curve: `python -m benchmarks.curves paceline|sb3 ENV SEED RESULT_FILE`.

Paceline has its defaults. SB3 has the settings of hyperparams/ppo.yml in DLR-RM/rl-baselines3-zoo, where they
stand under CartPole-v1, LunarLander-v2 and HalfCheetah-v3, and one PyTorch thread.
"""

import json
import statistics
import sys
import time
from pathlib import Path

GOALS = {"CartPole-v1": 475, "LunarLander-v3": 200, "HalfCheetah-v5": 2000}
BUDGETS = {"CartPole-v1": 100_000, "LunarLander-v3": 1_000_000, "HalfCheetah-v5": 1_000_000}
EPISODES = 20


class Curve:
    """The mean return of the latest training episodes against the seconds since it was made."""

    def __init__(self, env: str) -> None:
        self.points: list[tuple[float, int, float]] = []
        self._goal, self._start = GOALS[env], time.perf_counter()

    def add(self, steps: int, mean_return: float) -> None:
        self.points.append((time.perf_counter() - self._start, steps, mean_return))

    @property
    def reached(self) -> bool:
        return bool(self.points) and self.points[-1][2] >= self._goal


def _paceline(env: str, seed: int) -> Curve:
    from paceline import Callback, Config, Trainer

    class Watch(Callback):
        def on_update(self, trainer: Trainer, metrics: dict) -> None:
            if metrics["episodes"] >= EPISODES:
                curve.add(metrics["env_steps"], metrics["episode_return"])
            if curve.reached:
                trainer.stop()

    curve = Curve(env)
    Trainer(env, Config(steps=BUDGETS[env], seed=seed), callbacks=[Watch()]).train()
    return curve


def _zoo_settings(env: str) -> dict:
    from torch import nn

    names = ("n_envs", "n_steps", "batch_size", "n_epochs", "gamma", "gae_lambda", "ent_coef")
    values, more = {
        "CartPole-v1": (
            (8, 32, 256, 20, 0.98, 0.8, 0.0),
            {"learning_rate": lambda left: 1e-3 * left, "clip_range": lambda left: 0.2 * left},
        ),
        "LunarLander-v3": ((16, 1024, 64, 4, 0.999, 0.98, 0.01), {}),
        "HalfCheetah-v5": (
            (1, 512, 64, 20, 0.98, 0.92, 0.000401762),
            {"learning_rate": 2.0633e-05, "clip_range": 0.1, "max_grad_norm": 0.8, "vf_coef": 0.58096},
        ),
    }[env]
    if env == "HalfCheetah-v5":
        network = {"net_arch": [256, 256], "activation_fn": nn.ReLU, "log_std_init": -2, "ortho_init": False}
        more |= {"normalize": True, "policy_kwargs": network}
    return dict(zip(names, values, strict=True)) | more


def _sb3(env: str, seed: int) -> Curve:
    import torch
    from stable_baselines3 import PPO
    from stable_baselines3.common.callbacks import BaseCallback
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    class Watch(BaseCallback):
        def _on_rollout_end(self) -> None:
            if len(episodes := self.model.ep_info_buffer) == EPISODES:
                curve.add(self.num_timesteps, statistics.fmean(episode["r"] for episode in episodes))

        def _on_step(self) -> bool:
            return not curve.reached

    torch.set_num_threads(1)
    curve, settings = Curve(env), _zoo_settings(env)
    # It would ask for frames, and LunarLander then piles up exhaust particles that slow it several times.
    envs = make_vec_env(env, settings.pop("n_envs"), seed, env_kwargs={"render_mode": None})
    if settings.pop("normalize", False):
        envs = VecNormalize(envs, gamma=settings["gamma"])
    model = PPO("MlpPolicy", envs, seed=seed, device="cpu", stats_window_size=EPISODES, **settings)
    model.learn(BUDGETS[env], Watch())
    return curve


if __name__ == "__main__":
    contestant, env_id, seed_text, result_file = sys.argv[1:]
    result = {"paceline": _paceline, "sb3": _sb3}[contestant](env_id, int(seed_text))
    seconds = result.points[-1][0] if result.reached else None
    Path(result_file).write_text(json.dumps({"seconds": seconds, "points": result.points}))
