"""A task that needs memory: see a cue once, and name it four steps later."""

import gymnasium
from gymnasium import spaces

import paceline

BLANK, DELAY = 2, 4


class Recall(gymnasium.Env):
    observation_space = spaces.Discrete(3)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.steps = int(self.np_random.integers(2)), 0
        return self.cue, {}

    def step(self, action):
        self.steps += 1
        over = self.steps > DELAY
        return BLANK, float(over and action == self.cue), over, False, {}


def main():
    config = paceline.Config(recurrent="gru", steps=12_000, rollout_steps=64, epochs=4, workers=0)
    with paceline.Trainer(Recall, config) as trainer:
        trainer.train()
        policy = trainer.policy()

    env = Recall()
    for seed in range(4):
        (observation, _), over = env.reset(seed=seed), False
        episode = policy.episode()  # It carries the memory, so make a new one at each reset.
        while not over:
            action = episode.act(observation)
            observation, _, over, _, _ = env.step(action)
        print(f"The cue was {env.cue}, and the policy said {action}.")


if __name__ == "__main__":
    main()
