"""A few seconds of tic-tac-toe against itself, and matches against random play before and after."""

import paceline

GAME = "classic/tictactoe-v3"


def show_match(when, policy):
    result = paceline.evaluate(policy, GAME, episodes=200, opponent="random")
    print(f"{when}: {result.wins} wins, {result.draws} draws, {result.losses} losses.")


config = paceline.Config(self_play=True, steps=80_000, rollout_steps=64, pool_every=4)
with paceline.Trainer(GAME, config) as trainer:
    show_match("Before", trainer.policy())
    trainer.train()
    show_match("After", trainer.policy())
