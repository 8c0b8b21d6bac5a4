"""The tasks of `returns` by family, and the settings of plain PPO.

The return of random play was measured with `references.random_play`, over 20 to 2,000 episodes. It obeys
action masks, as Taxi's. For tic-tac-toe, the trader, the bandit, the quotes and the wafer it is calculated.
"""

from dataclasses import dataclass, field, replace

PLAIN_PPO = (
    *("--gamma", "0.99", "--gae-lambda", "0.95", "--learning-rate", "1e-3"),
    *("--entropy-coef", "0", "--novelty-coef", "0", "--initial-std", "0.6", "--desired-kl", "0"),
    *("--no-recompute-advantages", "--no-center-values", "--no-stagger-episodes"),
)
HELD_OUT_FAMILIES = ("operations", "small-mujoco", "assorted", "dm-control", "metaworld")
_ROBOT_FAMILIES = ("mujoco", "small-mujoco", "dm-control", "metaworld")


@dataclass(frozen=True)
class Task:
    env: str
    steps: str
    random: float
    """The mean return of random play."""
    episodes: int = 100
    """The number of evaluation episodes."""
    flags: tuple[str, ...] = ()
    family: str = ""
    env_args: dict[str, object] = field(default_factory=dict, hash=False)
    horizon: int | None = None
    opponent: str | None = None
    """If given, training is self-play, and evaluation is against this opponent."""
    eval_env: str | None = None
    """Where the policy is evaluated, if not where it was trained."""
    costs: bool = False
    """Whether returns are all costs, so that none is above 0."""
    resumable: bool = True
    team: bool = False
    """Whether returns are the sum over the agents, and not their mean."""
    stochastic: bool = False
    """Whether the evaluation samples actions."""

    @property
    def held_out(self) -> bool:
        return self.family in HELD_OUT_FAMILIES

    @property
    def plain_flags(self) -> tuple[str, ...]:
        """Plain PPO, with the textbook's learning rate for robots and its entropy bonus for self-play."""
        flags = PLAIN_PPO
        if self.family in _ROBOT_FAMILIES or self.env == "BipedalWalker-v3":
            flags += ("--learning-rate", "3e-4")
        if self.opponent:
            flags += ("--entropy-coef", "0.01")
        return flags


def _with_families(families: dict[str, dict[str, Task]]) -> dict[str, Task]:
    return {
        name: replace(task, family=family)
        for family, tasks in families.items()
        for name, task in tasks.items()
    }


def _suite(name: str, *values: object, **fields: object) -> Task:
    return Task(f"benchmarks.suite.{name}", *values, **fields)


def _self_play(random: float, script: str, **env_args: object) -> Task:
    opponent = f"benchmarks/suite/games.py:{script}"
    env_args["scripted"] = False
    return _suite("games:Skirmish", "500k", random, 200, env_args=env_args, opponent=opponent)


def _dm_control(name: str, random: float) -> Task:
    return Task(f"envpool/{name}-v1", "1M", random, 20)


def _metaworld(name: str, random: float) -> Task:
    return Task(f"envpool/MetaWorld/{name}-v3", "500k", random, 50)


_SPREAD, _SPEAKER = "mpe/simple_spread-v4", "mpe/simple_speaker_listener-v4"
_EASY, _HARD = (f"popgym-PositionOnlyCartPole{level}-v0" for level in ("Easy", "Hard"))
_IPPO, _MAPPO = ("--algo", "ippo"), ("--algo", "mappo")
_GRU, _FLAT, _NO_MISSION = ("--recurrent", "gru"), ("--grid", "flat"), ("--drop-keys", "mission")

_USERS_WORK = {
    "plants": {
        "greenhouse": _suite("plants:Greenhouse", "100k", -317, 40, costs=True),
        "reservoir": _suite("plants:Reservoir", "100k", 763, 20),
        "pumps": _suite("plants:Pumps", "150k", -795, 20, costs=True),
        "battery": Task("examples.battery:Battery", "150k", -5.15),
    },
    "signals": {
        "trader": _suite("signals:Trader", "200k", -133, 40),
        "pricing": _suite("signals:Pricing", "100k", 1353),
        "bandit": _suite("signals:Bandit", "20k", 0, 4000),
    },
    "horizons": {
        "crop": _suite("horizons:Crop", "100k", -9.2),
        "cellar": _suite("horizons:Cellar", "100k", 10.2, 300),
        "charging": _suite("horizons:Charging", "100k", -7.23, 300, costs=True),
        "campaign": _suite("horizons:Campaign", "50k", -11.6, 300),
        "invest": _suite("horizons:Invest", "300k", 1125, 1),
    },
    "grids": {
        "quotes": _suite("grids:Quotes", "50k", 0),
        "queues": _suite("grids:Queues", "50k", 0.31),
        "wafer": _suite("grids:Wafer", "30k", 0.5, 1000),
        "forage": _suite("grids:Forage", "60k", 0.04, 200),
        "forage-codes": _suite("grids:Forage", "60k", 0.04, 200, env_args={"encoding": "codes"}),
    },
    "parts": {
        "lighting": _suite("parts:Lighting", "100k", -108, 30, costs=True),
        "traffic": _suite("parts:Traffic", "150k", -365, 30, costs=True),
        "arm": _suite("parts:Arm", "200k", -22.6),
        "furnace": _suite("parts:Furnace", "200k", -238, 30, costs=True),
    },
    "games": {
        "skirmish": _suite("games:Skirmish", "200k", -1.34, 300),
        "skirmish-mixed": _suite("games:Skirmish", "200k", -1.26, 300, env_args={"mixed": True}),
        "skirmish-self": _self_play(-1.32, "script"),
        "skirmish-self-mixed": _self_play(-1.26, "mixed_script", mixed=True),
    },
    "operations": {
        "inventory": _suite("operations:Inventory", "100k", -308, 300),
        "sequencing": _suite("operations:Sequencing", "100k", -124, 1000, costs=True),
        "maintenance": _suite("operations:Maintenance", "150k", -1619, 50, costs=True),
    },
}
_PORTS = {
    "ports": {
        "quick-cartpole": Task("paceline/CartPole-v1", "30k", 22.5, 30),
        "quick-pendulum": Task("paceline/Pendulum-v1", "60k", -1227, costs=True),
        "quick-car": _suite("ports:MountainCar", "200k", -200, 50, costs=True),
        "quick-car-continuous": _suite("ports:MountainCarContinuous", "100k", -33.3, 20),
        "quick-cliff": _suite("ports:CliffWalking", "100k", -2079, 1, horizon=200, costs=True),
        "quick-spread": Task("paceline/Spread-v0", "150k", -26.2, 200, costs=True),
    },
}
_LIBRARIES = {
    "box2d": {
        "lander": Task("LunarLander-v3", "1M", -181),
        "bipedal": Task("BipedalWalker-v3", "1M", -96.4, 20),
    },
    "mujoco": {
        "swimmer": Task("Swimmer-v5", "500k", -1.5, 20),
        "ant": Task("Ant-v5", "1M", -61.5, 20),
        "walker": Task("Walker2d-v5", "1M", 0.33, 20),
        "cheetah": Task("HalfCheetah-v5", "1M", -296, 20),
        "humanoid": Task("Humanoid-v5", "1M", 112, 20),
    },
    "pettingzoo": {
        "spread-mappo": Task(_SPREAD, "400k", -26.7, 200, _MAPPO, costs=True),
        "tictactoe": Task("classic/tictactoe-v3", "300k", 0, 1000, opponent="random"),
    },
    "partial-view": {
        "popgym-gru": Task(_EASY, "150k", 0.11, flags=_GRU),
        "door-key": Task("MiniGrid-DoorKey-5x5-v0", "50k", 0.03, flags=_NO_MISSION),
        "memory": Task("MiniGrid-MemoryS7-v0", "500k", 0.12, flags=_NO_MISSION + _GRU),
    },
    "small-mujoco": {
        "hopper": Task("Hopper-v5", "1M", 16.8, 20),
        "reacher": Task("Reacher-v5", "500k", -43.1, costs=True),
        "double-pendulum": Task("InvertedDoublePendulum-v5", "300k", 52.8, 20),
        "inverted-pendulum": Task("InvertedPendulum-v5", "100k", 5.3, 20),
    },
    "assorted": {
        "acrobot": Task("Acrobot-v1", "200k", -498, costs=True),
        "lander-continuous": Task("LunarLanderContinuous-v3", "500k", -214),
        "taxi": Task("Taxi-v4", "500k", -187, 500),
        "frozen-lake": Task("FrozenLake-v1", "200k", 0.02, 1000),
        "speaker-listener": Task(_SPEAKER, "200k", -44.2, 200, _MAPPO, costs=True),
        "popgym-hard-gru": Task(_HARD, "300k", 0.04, flags=_GRU),
    },
    "dm-control": {
        "dmc-cheetah-run": _dm_control("CheetahRun", 3.79),
        "dmc-walker-walk": _dm_control("WalkerWalk", 31.4),
        "dmc-walker-run": _dm_control("WalkerRun", 22.7),
        "dmc-quadruped-walk": _dm_control("QuadrupedWalk", 140),
        "dmc-reacher-hard": _dm_control("ReacherHard", 11.4),
        "dmc-finger-turn-hard": _dm_control("FingerTurnHard", 61.9),
        "dmc-hopper-hop": _dm_control("HopperHop", 0.01),
        "dmc-cartpole-sparse": _dm_control("CartpoleSwingupSparse", 0),
        "dmc-acrobot-swingup": _dm_control("AcrobotSwingup", 2.53),
        "dmc-ball-in-cup": _dm_control("BallInCupCatch", 65.6),
    },
    "metaworld": {
        "metaworld-reach": _metaworld("Reach", 832),
        "metaworld-button-press": _metaworld("ButtonPress", 188),
        "metaworld-door-open": _metaworld("DoorOpen", 309),
        "metaworld-drawer-open": _metaworld("DrawerOpen", 660),
        "metaworld-push": _metaworld("Push", 24.5),
    },
}
FAMILIES = _USERS_WORK | _PORTS | _LIBRARIES
QUICK = _with_families(_USERS_WORK | _PORTS)
FULL = _with_families(FAMILIES)


def _variant(name: str, **changes: object) -> Task:
    return replace(FULL[name], **changes)


def _original(port: str, env: str, steps: str, random: float, **changes: object) -> Task:
    return _variant(port, env=env, steps=steps, random=random, **changes)


def _outlier(name: str) -> Task:
    env, clean = f"benchmarks.suite.outliers:{name}", FULL["quick-cartpole"].env
    return _variant("quick-cartpole", env=env, steps="100k", eval_env=clean, resumable=False)


def _envs(count: int) -> tuple[str, ...]:
    return "--num-envs", str(count)


# Papoudakis et al. (2021), "Benchmarking multi-agent deep reinforcement learning algorithms in cooperative
# tasks", report the team's return with sampled actions. Episodes have 50 steps in Foraging and 500 in the
# warehouse, as here.
_AS_PUBLISHED = {"family": "pettingzoo", "team": True, "stochastic": True}
# Near-duplicates, negative controls and cooperative tasks from the literature, which are outside the suite.
VARIANTS = {
    "cartpole": _original("quick-cartpole", "CartPole-v1", "100k", 22.8, episodes=100),
    "pendulum": _original("quick-pendulum", "Pendulum-v1", "200k", -1231),
    "pendulum-256": _original("quick-pendulum", "Pendulum-v1", "200k", -1231, flags=_envs(256)),
    "car": _original("quick-car", "MountainCar-v0", "300k", -200, episodes=100),
    "car-continuous": _original(
        "quick-car-continuous", "MountainCarContinuous-v0", "100k", -33.4, episodes=100
    ),
    "cliff": _original("quick-cliff", "CliffWalking-v1", "100k", -1985),
    "quick-cartpole-6k": _variant("quick-cartpole", steps="6k"),
    "quick-cartpole-4096": _variant("quick-cartpole", steps="2M", flags=_envs(4096)),
    "quick-observation-outlier": _outlier("ObservationOutlier"),
    "quick-reward-outlier": _outlier("RewardOutlier"),
    "quick-early-reward-outlier": replace(_outlier("RewardOutlier"), steps="40k", env_args={"at_step": 5000}),
    "quick-pendulum-1": _variant("quick-pendulum", steps="200k", flags=_envs(1)),
    "quick-pendulum-256": _variant("quick-pendulum", steps="200k", flags=_envs(256)),
    "lander-256": _variant("lander", flags=_envs(256)),
    "lander-lag": _variant("lander", flags=("--max-lag", "1")),
    "cheetah-tuned": _variant("cheetah", flags=("--config", "examples/half_cheetah.toml")),
    "spread-ippo": _variant("spread-mappo", flags=_IPPO),
    "spread-compiled-ippo": _variant("spread-mappo", env="paceline/Spread-v0", eval_env=_SPREAD, flags=_IPPO),
    "spread-compiled-mappo": _variant("spread-mappo", env="paceline/Spread-v0", eval_env=_SPREAD),
    "popgym-mlp": _variant("popgym-gru", flags=()),
    "popgym-hard-mlp": _variant("popgym-hard-gru", flags=()),
    "door-key-flat": _variant("door-key", flags=_NO_MISSION + _FLAT),
    "memory-flat": _variant("memory", flags=_NO_MISSION + _FLAT),
    "foraging-coop": Task("Foraging-8x8-2p-2f-coop-v3", "500k", 0.004, **_AS_PUBLISHED),
    "rware-tiny": Task("rware-tiny-2ag-v2", "500k", 0.02, 30, **_AS_PUBLISHED),
}


def _off_policy(algo: str, steps: dict[str, str]) -> dict[str, Task]:
    return {
        f"{algo}-{name}": _variant(name, steps=own, flags=("--algo", algo)) for name, own in steps.items()
    }


# DQN gets half of PPO's steps, but for LunarLander.
OFF_POLICY = (
    _off_policy("sac", dict.fromkeys(("cheetah", "hopper", "walker", "ant", "humanoid"), "300k"))
    | _off_policy("sac", dict.fromkeys(FAMILIES["dm-control"], "500k"))
    | _off_policy("dqn", {"lander": "200k", "quick-cartpole": "15k", "taxi": "250k"})
)

TIERS = {"quick": QUICK, "full": FULL, "variants": VARIANTS, "off-policy": OFF_POLICY}
TASKS = FULL | VARIANTS | OFF_POLICY
