"""One cheap task in every form that `features` times: keep a drifting point near 0, seen by many sensors."""

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete

import paceline

_EPISODE_STEPS, _CHOICES, _PUSHES = 150, 5, 3


def _action_space(box: bool) -> gymnasium.Space:
    return Box(-1, 1, (_PUSHES,)) if box else Discrete(_CHOICES)


def _push(action) -> float:
    return np.sum(np.asarray(action)) / _CHOICES - 0.4


class Drift(gymnasium.Env):
    """With `keys`, a critic may also see the wind. With `goals`, the point must reach a goal."""

    def __init__(self, sensors: int, box: bool = False, keys: bool = False, goals: bool = False) -> None:
        self._gains, self._point = np.linspace(-1, 1, sensors, dtype=np.float32), Box(-9, 9, (1,))
        self.observation_space, self.action_space = Box(-9, 9, (sensors,)), _action_space(box)
        self._keys = ["wind"] if keys else ["achieved_goal", "desired_goal"] if goals else []
        if self._keys:
            parts = dict.fromkeys(self._keys, self._point)
            self.observation_space = Dict(sensors=self.observation_space, **parts)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        super().reset(seed=seed)
        self._steps, self._position = 0, self.np_random.uniform(-1, 1)
        return self._observe(), {}

    def step(self, action) -> tuple:
        self._steps += 1
        self._position = min(max(self._position + 0.1 * _push(action), -9), 9)
        return self._observe(), -abs(self._position), False, self._steps == _EPISODE_STEPS, {"cost": 0.1}

    def compute_reward(self, achieved: np.ndarray, desired: np.ndarray, info: object) -> np.ndarray:
        return -abs(achieved - desired)[..., 0]

    def _observe(self) -> np.ndarray | dict:
        sensors = self._gains * np.float32(self._position)
        if not self._keys:
            return sensors
        points = {key: np.float32([self._position * (key != "desired_goal")]) for key in self._keys}
        return {"sensors": sensors} | points


class CompiledDrift(paceline.CompiledEnv):
    time_limit = _EPISODE_STEPS
    state_dtype = (("position", "f8"), ("wind", "f8"))
    info_names = ("cost",)

    def __init__(self, sensors: int, box: bool = False) -> None:
        super().__init__(gains=np.linspace(-1, 1, sensors))
        self.observation_space = Dict(sensors=Box(-9, 9, (sensors,)), wind=Box(-1, 1, (1,)))
        self.action_space = _action_space(box)

    @staticmethod
    def start(state, params, rng):
        state["position"], state["wind"] = rng.uniform(-1, 1), rng.uniform(-0.1, 0.1)

    @staticmethod
    def advance(state, params, action, rng):
        state["position"] = min(max(state["position"] + 0.1 * (_push(action) + state["wind"]), -9), 9)
        return -abs(state["position"]), False

    @staticmethod
    def observe(state, params, out):
        out["wind"][0] = state["wind"]
        for sensor in range(len(params.gains)):
            out["sensors"][sensor] = params.gains[sensor] * state["position"]

    @staticmethod
    def info(state, params, out):
        out[0] = 0.1
