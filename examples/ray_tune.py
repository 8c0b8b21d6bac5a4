"""Search learning rates with Ray Tune, on a cluster that is running.

It needs: pip install "ray[tune]", and then ray start --head or RAY_ADDRESS.
"""

import tempfile

import ray
from ray import tune

import paceline


class Report(paceline.Callback):
    """Shows Tune every update, so that a scheduler could end a poor trial early."""

    def on_update(self, trainer, metrics):
        if metrics["episode_return"] is not None:
            tune.report({name: metrics[name] for name in ("episode_return", "env_steps")})


def trial(settings):
    config = paceline.Config(steps=16_000, workers=0, **settings)  # Tune gives each trial one CPU.
    with paceline.Trainer("CartPole-v1", config, callbacks=[Report()]) as trainer:
        trainer.train()


def main():
    ray.init("auto")
    with tempfile.TemporaryDirectory() as folder:
        tuner = tune.Tuner(
            trial,
            param_space={"learning_rate": tune.grid_search([1e-7, 1e-5, 1e-3])},
            tune_config=tune.TuneConfig(metric="episode_return", mode="max", reuse_actors=True),
            run_config=tune.RunConfig(storage_path=folder, verbose=0),
        )
        best = tuner.fit().get_best_result()
    print(f"{best.config} did best, with the return {best.metrics['episode_return']:.0f}.")


if __name__ == "__main__":
    main()
