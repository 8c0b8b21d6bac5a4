"""Every setting of a run."""

import dataclasses
from collections.abc import Mapping
from functools import partial
from typing import Any, Self

from paceline.config.other_libraries import advice_for
from paceline.config.values import (
    ADDRESS,
    DATA,
    SWITCH,
    TEXT,
    checked,
    choice,
    count,
    number,
    setting,
    several,
    table,
)
from paceline.errors import InputError, suggest

_run = partial(setting, group="run")
_env = partial(setting, group="environment")
_ppo = partial(setting, group="PPO")
_network = partial(setting, group="network")
_agents = partial(setting, group="many agents")
_workers = partial(setting, group="workers")

CHANGEABLE = (
    *("steps", "target_return", "max_seconds", "checkpoint_every", "keep_checkpoints"),
    *("eval_every", "eval_episodes", "tensorboard", "label", "device"),
    *(
        "workers",
        "worker_kind",
        "worker_timeout",
        "max_restarts",
        "inference",
        "ray",
        "worker_cpus",
        "worker_gpus",
    ),
)
"""The settings that may differ after a resume. None of them changes what is learned from a batch."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """The settings of a run: frozen, validated, and data only.

    A setting that is None is off, or is chosen from the environment's spaces, agents and time limit.
    `Trainer.config` and the run's `config.toml` hold the choices.
    """

    algo: str | None = _run(
        None, choice("ppo", "ippo", "mappo"), "The algorithm. Default: ppo for one agent, ippo for several."
    )
    steps: int = _run(1_000_000, count(), "Environment steps over all environments, rounded up to a batch.")
    seed: int = _run(0, count(0), "Fixes every random choice of the run.")
    target_return: float | None = _run(
        None, number(), "Stop at this return: the evaluation's if there is one, else the training's."
    )
    max_seconds: float | None = _run(None, number(positive=True), "Stop after this much training time.")
    checkpoint_every: int = _run(500_000, count(), "Steps between checkpoints.")
    keep_checkpoints: int = _run(3, count(), "How many of the latest checkpoints stay, besides the best.")
    eval_every: int | None = _run(None, count(), "Steps between evaluations on separate environments.")
    eval_episodes: int = _run(10, count(), "Episodes in each of those evaluations.")
    log_info: tuple[str, ...] = _run((), several(TEXT), "Numbers in `info` whose mean is logged.")
    tensorboard: bool = _run(False, SWITCH, "Also write the metrics for TensorBoard.")
    label: str | None = _run(None, TEXT, "The run's name in reports.")

    env_args: Mapping[str, Any] = _env(None, table(DATA), "Keyword arguments of the environment.")
    eval_env_args: Mapping[str, Any] = _env(None, table(DATA), "Arguments that differ in evaluation.")
    vector: bool = _env(False, SWITCH, "Use the native vector form of a Gymnasium id.")
    horizon: int | None = _env(None, count(), "Truncate episodes here. Default: the environment's own limit.")
    frame_stack: int = _env(1, count(), "Show the policy this many of the latest observations.")
    seed_each_episode: bool | None = _env(
        None, SWITCH, "Off seeds only the first reset. Default: on, unless seeding is slow, as in ALE."
    )
    num_envs: int | None = _env(None, count(), "Copies of the environment. Default: 8.")
    rollout_steps: int | None = _env(None, count(), "Steps per environment between updates. Default: 256.")

    minibatch_size: int | None = _ppo(
        None, count(), "Most rows per gradient step. Default: 64; 256 for images, memory or several agents."
    )
    epochs: int | None = _ppo(None, count(), "Passes over each batch. Default: 10; 4 for images.")
    learning_rate: float | None = _ppo(
        None,
        number(0),
        "Adam's step size. Default: 1e-3; 2e-3 / n for n Box actions, from 2 to 20; 3e-4 for images.",
    )
    schedule: str = _ppo("linear", choice("linear", "constant"), "Whether the step size falls to 0.")
    gamma: float | None = _ppo(
        None, number(0, 1), "The discount. Default: 0.99; 0.95 for a time limit of 50 steps or fewer."
    )
    gae_lambda: float | None = _ppo(
        None, number(0, 1), "GAE's λ. Default: 0.95; 0.8 for a time limit of 50 steps or fewer."
    )
    clip_range: float = _ppo(0.2, number(positive=True), "How far the probability ratio may move from 1.")
    value_clip: float = _ppo(0.0, number(0), "How far a normalised value may move in an update. 0 is off.")
    entropy_coef: float | None = _ppo(
        None,
        number(0),
        "The entropy bonus. Default: 0; for discrete actions, 0.01 with images or several agents "
        "and 0.1 in self-play.",
    )
    value_coef: float = _ppo(0.5, number(0), "Weight of the value loss.")
    max_grad_norm: float = _ppo(0.5, number(0), "Clip each network's gradient to this norm. 0 is off.")
    target_kl: float = _ppo(0.0, number(0), "Skip the remaining epochs once the KL passes this. 0 is off.")
    value_target: str = _ppo(
        "lambda", choice("lambda", "return"), "Train the critic on the λ-return or the discounted return."
    )
    bootstrap_truncated: bool = _ppo(True, SWITCH, "Count the final observation's value on truncation.")
    normalize_advantages: bool = _ppo(True, SWITCH, "Give each batch's advantages mean 0 and deviation 1.")
    normalize_returns: bool = _ppo(True, SWITCH, "Let the critic predict standardised returns.")
    normalize_observations: bool = _ppo(True, SWITCH, "Standardise Box observations by running statistics.")
    observation_clip: float = _ppo(10.0, number(positive=True), "Bound on a standardised observation.")

    hidden: tuple[int, ...] = _network((64, 64), several(count()), "Hidden layers of actor and critic.")
    activation: str = _network("tanh", choice("tanh", "relu"), "The hidden layers' activation.")
    initial_std: float = _network(
        0.6, number(positive=True), "Starting deviation of Box actions, in half-widths of their bounds."
    )
    recurrent: str | None = _network(None, choice("gru", "lstm"), "Give actor and critic a memory.")
    recurrent_size: int = _network(64, count(), "Units of that memory.")
    chunk_length: int = _network(16, count(), "Most steps that a gradient flows back through the memory.")
    share_encoder: bool = _network(True, SWITCH, "Actor and critic share the CNN or your own encoder.")
    backend: str = _network(
        "auto", choice("auto", "compiled", "torch"), "auto is compiled whenever the network allows."
    )
    device: str = _network("auto", choice("auto", "cpu", "cuda", "mps"), "Where the torch back end runs.")

    sharing: str = _agents(
        "auto",
        choice("auto", "none", "all"),
        "Who shares a policy. auto: agents with the same spaces, named alike but for a trailing number.",
    )
    policy_map: Mapping[str, str] = _agents(None, table(TEXT), "Agent to policy. `bot` covers `bot_0`.")
    frozen: Mapping[str, str] = _agents(
        None, table(TEXT), "Policies that do not learn: name to `random`, `RUN` or `RUN#POLICY`."
    )
    roster: tuple[str, ...] = _agents((), several(TEXT), "All agents, where `possible_agents` is missing.")
    agent_identity: bool = _agents(False, SWITCH, "Tell a shared policy which agent it acts for.")
    team_reward: bool = _agents(False, SWITCH, "Train every agent on the sum of all agents' rewards.")
    self_play: bool = _agents(False, SWITCH, "One policy takes every seat and also meets its past selves.")
    pool_size: int = _agents(8, count(), "Past selves kept for self-play.")
    pool_every: int = _agents(10, count(), "Updates between additions to that pool.")
    pool_share: float = _agents(0.5, number(0, 1), "Share of episodes played against the pool.")

    workers: int | None = _workers(
        None, count(0), "Samplers beside the trainer; 0 samples inline. Default: one a core, if that pays."
    )
    worker_kind: str = _workers("process", choice("process", "thread"), "What a worker runs in.")
    worker_timeout: float = _workers(
        120.0, number(positive=True), "Seconds without a step after which a worker is restarted."
    )
    max_restarts: int = _workers(3, count(0), "Restarts of one worker before the run saves and stops.")
    max_lag: int | None = _workers(
        None, count(0), "Versions that data may lag, so that acting goes on. Default: 0; 2 when serving."
    )
    inference: str = _workers(
        "auto", choice("auto", "local", "server"), "Where workers act. auto: the server on a GPU, else local."
    )
    ray: str | None = _workers(None, ADDRESS, "Run the workers on Ray: an address, `auto` or `local`.")
    worker_cpus: float = _workers(1.0, number(0), "CPUs that Ray reserves for each worker.")
    worker_gpus: float = _workers(0.0, number(0), "GPUs that Ray reserves for each worker.")

    def __new__(cls, **settings: Any) -> Self:
        known = {name: repr(name) for name in cls.__dataclass_fields__}
        for name in settings:
            if name not in known:
                hint = advice_for(name, known) or suggest(name, known)
                raise InputError(f"There is no setting {name!r}.{hint}")
        config = super().__new__(cls)
        # A run's config.toml names every setting, and so says nothing of which ones somebody chose.
        object.__setattr__(config, "_given", frozenset(settings if len(settings) < len(known) / 2 else ()))
        return config

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if value is not None or field.default is not None:
                object.__setattr__(self, field.name, checked(field.name, field.metadata["kind"], value))
        if self.workers and self.num_envs and self.workers > self.num_envs:
            raise InputError(
                f"{self.workers} workers cannot share {self.num_envs} environments. "
                "Lower workers or raise num_envs."
            )
        if self.ray and self.workers == 0:
            raise InputError("ray places workers, but workers is 0. Raise workers or leave ray out.")
        if self.self_play and (self.policy_map or self.frozen or self.sharing == "none"):
            raise InputError("self_play seats one policy everywhere: leave out policy_map, frozen, sharing.")

    def replace(self, **changes: Any) -> "Config":
        """A copy with some settings changed."""
        config = dataclasses.replace(self, **changes)
        object.__setattr__(config, "_given", vars(self)["_given"] | changes.keys())
        return config


def was_given(config: Config, name: str) -> bool:
    """Whether a setting was named when the config was made, even if with its default value."""
    return name in vars(config)["_given"]
