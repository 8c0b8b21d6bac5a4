"""Every setting of a run."""

import dataclasses
import inspect
from collections.abc import Mapping
from functools import partial, wraps
from typing import Any

from paceline.config.other_libraries import advice_for
from paceline.config.values import (
    ADDRESS,
    DATA,
    SCHEDULES,
    SWITCH,
    TEXT,
    Points,
    check_fields,
    choice,
    count,
    number,
    optional,
    setting,
    several,
    table,
)
from paceline.errors import InputError, suggest
from paceline.sharing import masked

_run = partial(setting, group="run")
_env = partial(setting, group="environment")
_ppo = partial(setting, group="PPO")
_network = partial(setting, group="network")
_agents = partial(setting, group="many agents")
_workers = partial(setting, group="workers")

CHANGEABLE = (
    *("steps", "target_return", "max_seconds", "checkpoint_every", "keep_checkpoints"),
    *("eval_every", "eval_episodes", "final_eval", "test_seed", "tensorboard", "track", "label"),
    *("device", "threads", "compile_env"),
    *("workers", "worker_kind", "worker_timeout", "max_restarts", "inference"),
    *("ray", "worker_cpus", "worker_gpus"),
)
"""The settings that may differ after a resume. None of them changes what is learned from a batch."""

SHORTEST_MEASURED_RUN = 2000
"""A shorter run only tries whether things work, and has no final evaluation."""

IMITATION_SETTINGS = (
    *("steps", "seed", "eval_episodes", "eval_seed", "test_seed", "label"),
    *("env_args", "vector", "horizon", "wrapper", "drop_keys", "critic_keys", "max_entities", "frame_stack"),
    "cost_limit",  # Only for the runs that start from the clone.
    *("seed_each_episode", "compile_env", "minibatch_size", "epochs", "learning_rate", "max_grad_norm"),
    *("normalize_observations", "scale_by_nonzero", "observation_clip", "outlier_clip"),
    *("hidden", "critic_hidden", "activation", "layer_norm", "grid", "initial_std"),
    *("recurrent", "recurrent_size", "chunk_length", "share_encoder", "backend", "device", "threads"),
    *("sharing", "policy_map", "roster", "agent_identity"),
)
"""The settings that `imitate` takes."""

ADDED_SETTINGS: dict[str, Any] = {
    "seed_each_episode": True,
    "compile_env": True,
    "threads": None,
    "wrapper": (),
    "drop_keys": (),
    "max_entities": 32,
    "critic_hidden": None,
    "layer_norm": False,
    "grid": "flat",
    "outlier_clip": 0.0,
    "bounds_coef": 0.0,
    "novelty_coef": 0.0,
    "center_values": False,
    "adapt_discount": False,
    "stagger_episodes": False,
    "scale_by_nonzero": False,
    "eval_seed": None,
    "eval_stochastic": False,
    "final_eval": True,
    "eval_reset_options": {},
    "test_seed": 0,
    "track": None,
    "critic_keys": (),
    "schedules": {},
    "cost_limit": None,
    "critic_warmup": None,
    "teams": {},
    "league": False,
    "pool_opponent": (),
    "eval_opponent": None,
}
"""The settings that the first release lacked, each with the value that trains as it did."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """The settings and hyperparameters of a run: immutable, validated plain data.

    A setting that is None is off, or is chosen from the environment's spaces, agents and time limit.
    `Trainer.config` and the run's `config.toml` hold the chosen values. An unknown setting or an invalid
    value raises InputError.
    """

    algo: str | None = _run(
        None, choice("ppo", "ippo", "mappo"), "The algorithm. Default: ppo for one agent, ippo for several."
    )
    steps: int = _run(1_000_000, count(), "Total environment steps, rounded up to a whole batch.")
    seed: int = _run(0, count(0), "Seed of all the run's randomness.")
    target_return: float | None = _run(
        None, number(), "Stop at this mean return: in evaluation if eval_every is set, else in training."
    )
    max_seconds: float | None = _run(None, number(positive=True), "Stop after this many training seconds.")
    checkpoint_every: int = _run(
        500_000, count(), "Most steps between checkpoints. One a minute is saved anyway."
    )
    keep_checkpoints: int = _run(3, count(), "Number of recent checkpoints to keep, besides the best.")
    eval_every: int | None = _run(None, count(), "Steps between evaluations on separate environments.")
    eval_episodes: int = _run(10, count(), "Episodes per evaluation.")
    eval_seed: int | None = _run(
        1_000_000, optional(count(0)), "Seed of the validation episodes, which choose the best checkpoint."
    )
    eval_stochastic: bool = _run(False, SWITCH, "Sample actions in validation, and by default afterwards.")
    final_eval: bool = _run(
        True, SWITCH, "End by measuring which checkpoint and way of acting to ship, in about 5% more steps."
    )
    eval_opponent: str | None = _run(
        None,
        TEXT,
        "The opponent in evaluation: `random`, `file.py:function` or a run. Default in self-play: random.",
    )
    test_seed: int = _run(0, count(0), "Seed of the test episodes, which `paceline eval` plays.")
    log_info: tuple[str, ...] = _run((), several(TEXT), "Keys of `info` whose mean value is logged.")
    tensorboard: bool = _run(False, SWITCH, "Also write the metrics for TensorBoard.")
    track: str | None = _run(
        None, choice("wandb", "mlflow"), "Also send the settings and metrics to a tracker."
    )
    label: str | None = _run(None, TEXT, "The run's name in reports.")

    env_args: Mapping[str, Any] = _env(None, table(DATA), "Keyword arguments of the environment.")
    eval_env_args: Mapping[str, Any] = _env(None, table(DATA), "Overrides of env_args for evaluation.")
    eval_reset_options: Mapping[str, Any] = _env(None, table(DATA), "The `options` of resets in evaluation.")
    vector: bool = _env(False, SWITCH, "Use the Gymnasium id's native vector environment.")
    horizon: int | None = _env(None, count(), "Time limit in steps. Default: the environment's own limit.")
    wrapper: tuple[str, ...] = _env(
        (),
        several(TEXT),
        "Wrappers around the environment, as module:Class or file.py:Class, innermost first.",
    )
    drop_keys: tuple[str, ...] = _env(
        (), several(TEXT), "Keys of a Dict observation that the policy ignores."
    )
    critic_keys: tuple[str, ...] = _env(
        (), several(TEXT), "Keys of a Dict observation that only the critic sees."
    )
    max_entities: int = _env(32, count(), "Most entries of a Sequence in an observation.")
    frame_stack: int = _env(1, count(), "Number of recent observations stacked as the policy's input.")
    seed_each_episode: bool | None = _env(
        None, SWITCH, "Seed every reset, not only the first. Default: on, unless seeding is slow, as in ALE."
    )
    stagger_episodes: bool = _env(
        True, SWITCH, "Truncate first episodes at different steps, so that a batch covers a whole episode."
    )
    compile_env: bool = _env(True, SWITCH, "Compile a CompiledEnv. Turn it off to debug one as plain Python.")
    num_envs: int | None = _env(None, count(), "Number of parallel environments. Default: 8.")
    rollout_steps: int | None = _env(
        None,
        count(),
        "Steps per environment between updates. Default: for a batch of 2,048, or less on a small budget.",
    )

    minibatch_size: int | None = _ppo(
        None,
        count(),
        "Most transitions per minibatch. Default: 64; 256 for convolutions, recurrence, several agents, or "
        "up to 4 Box actions in a run of 1M steps or more; more in a large batch.",
    )
    epochs: int | None = _ppo(
        None, count(), "Passes over each batch. Default: 10; 4 for images, and for grids with several agents."
    )
    learning_rate: float | None = _ppo(
        None,
        number(0),
        "Adam's learning rate. Default: 1e-3; 2e-3 / n for n Box actions, from 2 to 20, and at most 1.5e-4 "
        "for more than 6; 3e-4 for images.",
    )
    schedule: str = _ppo(
        "linear", choice("linear", "constant"), "Learning-rate schedule: linear decay to 0, or constant."
    )
    schedules: Mapping[str, Points] = _ppo(
        None,
        SCHEDULES,
        "Values of learning_rate, clip_range or entropy_coef by steps, joined by lines: "
        "entropy_coef=0:0.02,500k:0.",
    )
    gamma: float | None = _ppo(
        None,
        number(0, 1),
        "Discount factor. Default: 0.99; 0.95 for a time limit of up to 25 steps, or 50 with Box actions.",
    )
    gae_lambda: float | None = _ppo(
        None,
        number(0, 1),
        "GAE's λ. Default: 0.95; 0.9 for 5 or 6 Box actions; 0.8 for more, or a time limit of 50 or fewer.",
    )
    adapt_discount: bool | None = _ppo(
        None,
        SWITCH,
        "Raise gamma and gae_lambda to suit long episodes. Default: on, unless you set either.",
    )
    clip_range: float = _ppo(0.2, number(positive=True), "PPO clips the probability ratio to 1 ± this.")
    value_clip: float = _ppo(0.0, number(0), "Clip range of the normalised value in an update. 0 is off.")
    entropy_coef: float | None = _ppo(
        None,
        number(0),
        "Weight of the entropy bonus. Default: 0; for discrete actions, 0.01 with convolutions or several "
        "agents, and 0.1 in self-play, or 0.15 if that is turn-based.",
    )
    bounds_coef: float = _ppo(
        0.03, number(0), "Weight of the penalty on Box means beyond their bounds. 0 is off."
    )
    novelty_coef: float = _ppo(
        1.0, number(0), "Weight of the novelty bonus, while the reward shows nothing to aim for. 0 is off."
    )
    cost_limit: float | None = _ppo(None, number(), "Keep the mean episode sum of info['cost'] under this.")
    critic_warmup: int | None = _ppo(
        None,
        count(0),
        "First updates in which only the critic learns. Default: 0; up to 10 if init_from has no critic.",
    )
    value_coef: float = _ppo(0.5, number(0), "Weight of the value loss.")
    max_grad_norm: float = _ppo(0.5, number(0), "Clip each network's gradient to this norm. 0 is off.")
    target_kl: float = _ppo(0.0, number(0), "Skip the remaining epochs once the KL exceeds this. 0 is off.")
    value_target: str = _ppo(
        "lambda", choice("lambda", "return"), "Train the critic on the λ-return or the discounted return."
    )
    bootstrap_truncated: bool = _ppo(True, SWITCH, "Bootstrap from the final observation on truncation.")
    normalize_advantages: bool = _ppo(True, SWITCH, "Standardise the advantages of each batch.")
    normalize_returns: bool = _ppo(True, SWITCH, "Train the critic on standardised returns.")
    center_values: bool = _ppo(True, SWITCH, "Shift the values so that their mean is that of their targets.")
    normalize_observations: bool = _ppo(True, SWITCH, "Standardise Box observations by running statistics.")
    scale_by_nonzero: bool = _ppo(
        True, SWITCH, "Scale a Box observation by its nonzero values, so that rare ones are not magnified."
    )
    observation_clip: float = _ppo(
        10.0,
        number(positive=True),
        "Clip standardised observations to ± this. Without normalize_observations, only if you set it.",
    )
    outlier_clip: float = _ppo(
        30.0,
        number(0),
        "Standard deviations at which rewards and the running statistics clip outliers. 0 is off.",
    )

    hidden: tuple[int, ...] = _network((64, 64), several(count()), "Hidden layer sizes of actor and critic.")
    critic_hidden: tuple[int, ...] | None = _network(
        None, several(count()), "Hidden layer sizes of the critic. Default: the same as hidden."
    )
    activation: str = _network("tanh", choice("tanh", "relu", "elu"), "The hidden layers' activation.")
    layer_norm: bool = _network(False, SWITCH, "Layer normalisation before each hidden layer's activation.")
    grid: str = _network(
        "auto",
        choice("auto", "conv", "flat"),
        "Read boards and tile maps with 3×3 convolutions, or flattened. auto: by their shape and dtype.",
    )
    initial_std: float = _network(
        0.6,
        number(positive=True),
        "Initial standard deviation of Box actions, in half-widths of their bounds. For up to 4 of "
        "them, in a run of 250k steps or more, it is 1 unless you set it.",
    )
    recurrent: str | None = _network(
        None, choice("gru", "lstm"), "Use a recurrent actor and critic (GRU or LSTM)."
    )
    recurrent_size: int = _network(64, count(), "Hidden units of the recurrent layer.")
    chunk_length: int = _network(16, count(), "Maximum steps of backpropagation through time.")
    share_encoder: bool = _network(True, SWITCH, "Actor and critic share the CNN or your own encoder.")
    backend: str = _network(
        "auto", choice("auto", "compiled", "torch"), "What runs the networks. auto: compiled where possible."
    )
    device: str = _network("auto", choice("auto", "cpu", "cuda", "mps"), "Device of the torch backend.")

    threads: int | None = _network(
        None, count(), "Threads that learn, and that step compiled environments. Default: one per core."
    )

    sharing: str = _agents(
        "auto",
        choice("auto", "none", "all"),
        "Which agents share a policy. auto: those with the same spaces and name, but for a trailing number.",
    )
    policy_map: Mapping[str, str] = _agents(None, table(TEXT), "Agent to policy name. `bot` covers `bot_0`.")
    frozen: Mapping[str, str] = _agents(
        None, table(TEXT), "Policies that do not learn: name to `random`, `file.py:function` or a run."
    )
    roster: tuple[str, ...] = _agents((), several(TEXT), "All agents, if there is no `possible_agents`.")
    agent_identity: bool = _agents(False, SWITCH, "Give a shared policy the agent's one-hot identity.")
    teams: Mapping[str, str] = _agents(
        None, table(TEXT), "Agent to the name of its side. Default: its name without a trailing number."
    )
    team_reward: bool = _agents(
        False, SWITCH, "Train every agent on the sum of all rewards; with teams or self_play, of its side's."
    )
    self_play: bool = _agents(False, SWITCH, "Train one policy against itself and its past snapshots.")
    league: bool = _agents(
        True,
        SWITCH,
        "In self-play, rate the opponents, keep a spread of the past, and meet the hardest most.",
    )
    pool_opponent: tuple[str, ...] = _agents(
        (), several(TEXT), "Further opponents in the self-play pool: `file.py:function` or a run."
    )
    pool_size: int = _agents(8, count(), "Number of past snapshots in the self-play pool.")
    pool_every: int = _agents(10, count(), "Updates between additions to the self-play pool.")
    pool_share: float = _agents(0.5, number(0, 1), "Fraction of episodes played against the pool.")

    workers: int | None = _workers(
        None, count(0), "Rollout workers; 0 samples in the trainer. Default: one per core, if that is faster."
    )
    worker_kind: str = _workers("process", choice("process", "thread"), "How each worker is run.")
    worker_timeout: float = _workers(
        120.0, number(positive=True), "Seconds without a step after which a worker is restarted."
    )
    max_restarts: int = _workers(3, count(0), "Restarts of one worker before the run saves and stops.")
    max_lag: int | None = _workers(
        None,
        count(0),
        "Maximum policy lag, in updates. Above 0, sampling overlaps learning. Default: 0; 2 when serving.",
    )
    inference: str = _workers(
        "auto",
        choice("auto", "local", "server"),
        "Where workers' actions are computed. auto: an inference server on a GPU, else in each worker.",
    )
    ray: str | None = _workers(None, ADDRESS, "Run the workers on Ray: an address, `auto` or `local`.")
    worker_cpus: float = _workers(1.0, number(0), "CPUs that Ray reserves for each worker.")
    worker_gpus: float = _workers(0.0, number(0), "GPUs that Ray reserves for each worker.")

    def __post_init__(self) -> None:
        check_fields(self)
        if self.workers and self.num_envs and self.workers > self.num_envs:
            raise InputError(
                f"{self.workers} workers cannot share {self.num_envs} environments. "
                "Lower workers or raise num_envs."
            )
        if self.ray and self.workers == 0:
            raise InputError("ray needs workers, but workers is 0. Raise workers or leave ray out.")
        if both := [key for key in self.critic_keys if key in self.drop_keys]:
            raise InputError(f"{both[0]!r} is in both drop_keys and critic_keys. Keep it in one.")
        if self.pool_opponent and not self.league:
            raise InputError("pool_opponent needs the setting league, which is off.")
        if self.self_play and (self.policy_map or self.frozen or self.sharing == "none"):
            raise InputError('self_play cannot be combined with policy_map, frozen or sharing="none".')

    def replace(self, **changes: Any) -> "Config":
        """Return a copy with some settings changed.

        Args:
            **changes: New values, by the name of the setting.

        Raises:
            InputError: A setting is unknown or a value is invalid.
        """
        config = dataclasses.replace(self, **changes)
        object.__setattr__(config, "_given", vars(self)["_given"] | changes.keys())
        return config


DISCOUNTS = ("gamma", "gae_lambda")
"""The settings that `adapt_discount` may raise."""
_NAMES = {name: repr(name) for name in Config.__dataclass_fields__}
_WRITTEN = {field.name for field in dataclasses.fields(Config) if field.default is not None}
_ALWAYS_WRITTEN = _WRITTEN - ADDED_SETTINGS.keys()
_dataclass_init = Config.__init__


@wraps(_dataclass_init)  # So that help() and editors show every setting.
def _checked_init(config: Config, **settings: Any) -> None:
    if unknown := [name for name in settings if name not in _NAMES]:
        hint = advice_for(unknown[0], _NAMES) or suggest(unknown[0], _NAMES)
        raise InputError(f"There is no setting {unknown[0]!r}.{hint}")
    # A run's config.toml lists every setting with a value, so it does not show which ones the user chose.
    is_of_a_run = settings.keys() >= _ALWAYS_WRITTEN
    if is_of_a_run:  # Then a missing setting is newer than the run.
        settings = {name: value for name, value in ADDED_SETTINGS.items() if name in _WRITTEN} | settings
    _dataclass_init(config, **settings)
    object.__setattr__(config, "_given", frozenset(() if is_of_a_run else settings))


Config.__init__ = _checked_init  # type: ignore[assignment]
Config.__doc__ = f"{inspect.getdoc(Config)}\n\nArgs:" + "".join(
    f"\n    {field.name}: {field.metadata['help']}" for field in dataclasses.fields(Config)
)


def as_config(config: object) -> Config:
    """Validate a `config` argument. None gives the defaults."""
    if not isinstance(config, Config | None):
        raise InputError(f"config must be a paceline.Config, not {config!r:.60}.")
    return config or Config()


def may_change(saved: Config, name: str, value: Any) -> bool:
    """Whether a resume takes this value: a `CHANGEABLE` setting's, or the same file's in another folder."""
    if name in ("wrapper", "frozen", "pool_opponent", "eval_opponent"):
        return masked(value) == masked(getattr(saved, name))
    return name in CHANGEABLE or value == getattr(saved, name)


def with_resume_changes(saved: Config, changes: Mapping[str, Any]) -> Config:
    """Return a saved run's settings with the changes, if a resume takes them all."""
    config = saved.replace(**changes)
    if fixed := [name for name in changes if not may_change(saved, name, getattr(config, name))]:
        raise InputError(
            f"{fixed[0]} cannot change in a resumed run. Start a new run from its weights with init_from."
        )
    return config


def is_evaluated(config: Config) -> bool:
    """Whether training plays evaluation episodes, on a schedule or at its end."""
    return bool(config.eval_every or (config.final_eval and config.steps >= SHORTEST_MEASURED_RUN))


def validation_seed(config: Config) -> int:
    """Without `eval_seed`, as in the first release, each training seed has its own validation episodes."""
    return config.seed if config.eval_seed is None else config.eval_seed


def was_given(config: Config, name: str) -> bool:
    """Whether a setting was named when the config was made, even if with its default value."""
    return name in vars(config)["_given"]
