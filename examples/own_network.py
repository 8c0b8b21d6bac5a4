"""Train with an encoder and a loss of your own, and load the result."""

import tempfile
from pathlib import Path

import torch
from torch import nn

import paceline


def make_encoder():
    return nn.Sequential(nn.Linear(4, 32), nn.LayerNorm(32), nn.ReLU())


def penalized(minibatch, outputs, terms):
    """PPO's terms, and a penalty on the KL divergence from the policy before the update."""
    log_ratio = outputs.log_prob - minibatch.proximal_log_prob
    divergence = log_ratio.exp() - 1 - log_ratio
    return {**terms, "penalty": 0.5 * (minibatch.policy_weight * divergence).mean()}


def main():
    config = paceline.Config(steps=24_000, minibatch_size=256, hidden=(32,), workers=0)
    torch.manual_seed(config.seed)  # The encoder's first weights are yours to seed.
    with tempfile.TemporaryDirectory() as folder:
        run = Path(folder, "run")
        with paceline.Trainer("CartPole-v1", config, run, encoder=make_encoder(), loss=penalized) as trainer:
            trainer.train()
        policy = paceline.load(run, encoder=make_encoder())  # The run holds weights, and never code.
    print(paceline.evaluate(policy, "CartPole-v1", episodes=5))


if __name__ == "__main__":
    main()
