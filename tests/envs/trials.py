"""An environment whose episodes are longer than its spec says."""

import gymnasium


class ThreeTrials(gymnasium.Wrapper):
    """An episode is three of Pendulum's, of four steps each."""

    def __init__(self):
        super().__init__(gymnasium.make("Pendulum-v1", max_episode_steps=4))

    def reset(self, **keywords):
        self.trials = 0
        return self.env.reset(**keywords)

    def step(self, action):
        observation, reward, _, truncated, info = self.env.step(action)
        self.trials += truncated
        if truncated and self.trials < 3:
            observation, info = self.env.reset()
        return observation, reward, False, self.trials == 3, info
