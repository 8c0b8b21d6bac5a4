"""The work that every contestant does.

All of them train separate 64x64 tanh actor and critic networks with Adam, for every epoch of every update.
The two SAC workloads instead take one gradient step of two scalar critics, the actor and the temperature for
each step of Pendulum, with ReLU networks and no normalised layers.
"""

from dataclasses import dataclass

HIDDEN = (64, 64)
RECURRENT_SIZE = 64
SAC_RANDOM_STEPS, SAC_REPLAY_SIZE = 128, 1_000_000
FRAMES_ID = "benchmarks/Frames-v0"
FRAME_SHAPE = (4, 84, 84)
COMPILED_IDS = {
    "CartPole-v1": "paceline/CartPole-v1",
    "Pendulum-v1": "paceline/Pendulum-v1",
    "mpe/simple_spread-v4": "paceline/Spread-v0",
}
"""Paceline's compiled version of each environment that has one."""


@dataclass(frozen=True)
class Workload:
    env_id: str
    num_envs: int
    rollout_steps: int
    minibatch_size: int
    """In rows. A row is one step of one agent."""
    epochs: int
    native_vector: bool = False
    """Step Gymnasium's array implementation of the environment instead of `num_envs` objects."""
    multi_agent: bool = False
    """A PettingZoo environment whose agents share one policy. A step of all its agents counts once."""
    recurrent: str | None = None
    sac_hidden: tuple[int, ...] = ()
    """The hidden layers, if the algorithm is SAC. The stopwatch is then read every `rollout_steps`."""

    @property
    def steps_per_update(self) -> int:
        return self.num_envs * self.rollout_steps

    def envs_each(self, workers: int) -> int:
        """Share the environments between workers. With no workers, the main process has them all."""
        share, left_over = divmod(self.num_envs, max(workers, 1))
        if left_over:
            raise ValueError(f"{workers} workers cannot share {self.num_envs} environments equally.")
        return share


WORKLOADS = {
    "classic": Workload("CartPole-v1", 1, 2048, 64, 10),
    "cheetah": Workload("HalfCheetah-v5", 1, 2048, 64, 10),
    "lander": Workload("LunarLander-v3", 16, 1024, 64, 4),
    "wide": Workload("CartPole-v1", 64, 128, 2048, 4),
    "wide-native": Workload("CartPole-v1", 64, 128, 2048, 4, native_vector=True),
    "massive": Workload("CartPole-v1", 1024, 32, 2048, 1),
    "massive-native": Workload("CartPole-v1", 1024, 32, 2048, 1, native_vector=True),
    "pendulum": Workload("Pendulum-v1", 4, 1024, 256, 2),
    "sac-small": Workload("Pendulum-v1", 1, 256, 100, 1, sac_hidden=(64, 64)),
    "sac-standard": Workload("Pendulum-v1", 1, 256, 256, 1, sac_hidden=(256, 256)),
    # RLlib has IPPO and TorchRL's recipe is MAPPO, whose critic costs a call of state() a step.
    "spread-ippo": Workload("mpe/simple_spread-v4", 16, 100, 1200, 10, multi_agent=True),
    "spread-mappo": Workload("mpe/simple_spread-v4", 16, 100, 1200, 10, multi_agent=True),
}

# These have subcommands of their own, since most peers cannot run them.
NETWORK_WORKLOADS = {
    "lstm": Workload("CartPole-v1", 8, 256, 256, 10, recurrent="lstm"),
    "gru": Workload("CartPole-v1", 8, 256, 256, 10, recurrent="gru"),
    "board": Workload("paceline/ConnectFour-v0", 8, 256, 256, 10, multi_agent=True),
    "images": Workload(FRAMES_ID, 8, 128, 256, 4),
    "sleepy": Workload("CartPole-v1", 16, 64, 256, 4),
    "uneven": Workload("CartPole-v1", 4, 64, 64, 4),
    "images-long": Workload(FRAMES_ID, 8, 1024, 256, 1),
}
