"""Small compiled environments. Their arithmetic is exact, so compiling changes no bit of a run."""

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete

import paceline


class Corridor(paceline.CompiledEnv):
    observation_space = Box(0, 1, (1,))
    action_space = Discrete(2)
    time_limit = 50
    state_dtype = [("position", "i4")]  # noqa: RUF012 - as users write it

    def __init__(self, length=12):
        super().__init__(length=length)

    @staticmethod
    def start(state, params, rng):
        state["position"] = rng.integers(3)

    @staticmethod
    def advance(state, params, action, rng):
        state["position"] += 1 if action else -1
        return -1.0, state["position"] >= params.length

    @staticmethod
    def observe(state, params, out):
        out[0] = state["position"] / params.length


class Shop(paceline.CompiledEnv):
    """Wait, buy or sell at a history of prices. It has every optional function."""

    observation_space = Dict({"shelf": Box(0, 9, (2, 3), np.int16), "price": Box(-99, 99, (1,), np.float64)})
    action_space, state_space = Discrete(3), Box(-99, 99, (2,))
    state_dtype = (("stock", "i1"), ("day", "i8"), ("sales", "i2", (2, 3)))
    time_limit, info_names = 9, ("stock", "day")

    def __init__(self, prices=(1.0, 2.5, 4.0, 0.5), fee=0):
        super().__init__(prices=prices, fee=fee)

    @staticmethod
    def start(state, params, rng):
        state["day"] = rng.integers(2, 6)

    @staticmethod
    def advance(state, params, action, rng):
        bought = (0, 1, -1)[action]
        state["stock"] += bought
        state["sales"][state["day"] % 2, action] += 1
        price = params.prices[state["day"] % len(params.prices)]
        state["day"] += 1
        return -bought * price - params.fee, rng.random() < 0.1

    @staticmethod
    def observe(state, params, out):
        out["shelf"][:] = state["sales"]
        out["price"][0] = params.prices[state["day"] % len(params.prices)]

    @staticmethod
    def action_mask(state, params, out):
        out[0], out[1], out[2] = True, state["stock"] < 2, state["stock"] > 0

    @staticmethod
    def global_state(state, params, out):
        out[0], out[1] = state["stock"], state["day"]

    @staticmethod
    def info(state, params, out):
        out[0], out[1] = state["stock"], state["day"]


class Camera(Corridor):
    """An image whose bytes do not fill its last column, a vector and a mask."""

    observation_space = Dict(
        {
            "action_mask": Box(0, 1, (2,), np.int8),
            "image": Box(0, 255, (37, 37, 3), np.uint8),
            "place": Box(-99, 99, (1,)),
        }
    )
    time_limit = 5

    @staticmethod
    def observe(state, params, out):
        out["image"][state["position"], 36, 2], out["image"][36, 36, 2] = 200, 7
        out["place"][0] = state["position"]
        out["action_mask"][0], out["action_mask"][1] = state["position"] > 0, 1


class Echo(paceline.CompiledEnv):
    """It observes the latest action, as `advance` got it."""

    observation_space, time_limit = Box(-99, 99, (2, 2)), 4
    state_dtype = (("heard", "f8", 4),)

    def __init__(self, action_space):
        super().__init__()
        self.action_space = action_space

    @staticmethod
    def start(state, params, rng):
        pass

    @staticmethod
    def advance(state, params, action, rng):
        for index, number in enumerate(np.asarray(action).ravel()):
            state["heard"][index] = number
        return 0, False

    @staticmethod
    def observe(state, params, out):
        for index in range(4):
            out[index // 2, index % 2] = state["heard"][index]


class Team(paceline.CompiledParallelEnv):
    """Three walkers, each paid for its own steps. There is no global state."""

    possible_agents = ["scout", "porter_0", "porter_1"]  # noqa: RUF012
    single_observation_space, single_action_space = Box(-99, 99, (2,)), Discrete(3)
    state_dtype = (("places", "i8", 3),)
    time_limit, info_names = 6, ("lead",)

    @staticmethod
    def start(state, params, rng):
        for agent in range(3):
            state["places"][agent] = rng.integers(3)

    @staticmethod
    def advance(state, params, actions, rewards, rng):
        for agent in range(3):
            state["places"][agent] += actions[agent]
            rewards[agent] = actions[agent] * (agent + 1)
        return state["places"].min() > 4

    @staticmethod
    def observe_agent(state, params, agent, out):
        out[0], out[1] = state["places"][agent], agent

    @staticmethod
    def action_mask(state, params, agent, out):
        out[:] = True
        out[2] = state["places"][agent] % 2 == 0

    @staticmethod
    def info(state, params, out):
        out[0] = state["places"].max()


class Stones(paceline.CompiledAECEnv):
    """Take one to three stones, and win with the last. Chance picks the mover, who may move twice."""

    possible_agents = ["north", "south"]  # noqa: RUF012
    single_observation_space, single_action_space = Box(0, 99, (2,)), Discrete(3)
    state_dtype = (("left", "i8"), ("mover", "i8"))
    time_limit, info_names = 6, ("left",)

    def __init__(self, most=14, players=2):
        super().__init__(most=most, players=players)

    @staticmethod
    def start(state, params, rng):
        state["left"], state["mover"] = rng.integers(1, params.most), rng.integers(params.players)

    @staticmethod
    def turn(state, params):
        return state["mover"]

    @staticmethod
    def advance(state, params, action, rewards, rng):
        mover = state["mover"]
        state["left"] -= action + 1
        state["mover"] = rng.integers(params.players)
        rewards[mover], rewards[1 - mover] = (1, -1) if state["left"] == 0 else (0, 0.25)
        return state["left"] == 0

    @staticmethod
    def observe_agent(state, params, agent, out):
        out[0], out[1] = state["left"], agent

    @staticmethod
    def action_mask(state, params, agent, out):
        for choice in range(3):
            out[choice] = choice < state["left"]

    @staticmethod
    def info(state, params, out):
        out[0] = state["left"]


def transitions(segments):
    """All that was recorded, in a form that is equal only if every number is."""

    def plain(value):
        if isinstance(value, dict):
            return {key: plain(each) for key, each in value.items()}
        return [plain(each) for each in value] if isinstance(value, tuple) else np.asarray(value).tolist()

    names = "ending", "observations", "next_observations", "actions", "masks", "rewards", "log_probs", "ticks"
    return {
        (each.env, each.episode, each.agent, each.start): {name: plain(getattr(each, name)) for name in names}
        for each in segments
    }
