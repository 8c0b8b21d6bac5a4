"""An environment with Atari's stacked frames that costs next to nothing, so that only training is timed."""

import gymnasium
import numpy as np

from benchmarks.workloads import FRAME_SHAPE, FRAMES_ID

_EPISODE_STEPS = 200


class Frames(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 255, FRAME_SHAPE, np.uint8)
    action_space = gymnasium.spaces.Discrete(6)

    def __init__(self) -> None:
        self._frames = np.random.default_rng(0).integers(256, size=(6, *FRAME_SHAPE), dtype=np.uint8)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        super().reset(seed=seed)
        return self._show(), {}

    def step(self, action: int) -> tuple:
        reward = float(action == self._shown)
        return self._show(), reward, False, False, {}

    def _show(self) -> np.ndarray:
        self._shown = self.np_random.integers(len(self._frames))
        return self._frames[self._shown].copy()


gymnasium.register(FRAMES_ID, Frames, max_episode_steps=_EPISODE_STEPS)
