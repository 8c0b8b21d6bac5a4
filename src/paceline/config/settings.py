"""Every setting, declared once. The flags, the settings page and the rules of a resume follow from that.

`Config` holds what the user gave. `resolve` in `defaults.py` chooses the rest, and returns `Settings`.
"""

import copy
import dataclasses
import enum
import inspect
from collections.abc import Mapping
from functools import partial, wraps
from typing import Any, Self, TypeVar

from paceline.config.other_libraries import advice_for
from paceline.config.values import (
    ADDRESS,
    DATA,
    SCHEDULES,
    SWITCH,
    TEXT,
    Kind,
    Points,
    checked_field,
    choice,
    count,
    number,
    setting,
    several,
    table,
)
from paceline.errors import InputError, suggest

ALGORITHMS = {"ppo": "ppo", "ippo": "ppo", "mappo": "ppo", "sac": "sac", "dqn": "dqn"}
"""For each value of `algo`, its module in `algorithms/`."""
OFF_POLICY_ALGORITHMS = ("sac", "dqn")
_ANY_LAG = 2**31


class Tag(enum.Flag):
    """What the rest of Paceline needs to know about a setting."""

    NONE = 0
    RESUMABLE = 1
    """A resume may change it, since it does not change what is learned from a batch."""
    BUDGET = 2 | RESUMABLE
    """It decides when training ends."""
    OUTPUT = 4 | RESUMABLE
    """It decides only what is written or sent."""
    MACHINE = 8 | RESUMABLE
    """It decides only where the work runs."""
    INHERITED = 16
    """A new run takes it from `init_from`."""
    NETWORK = 32 | INHERITED
    """It shapes the network, so that the weights fit no other value."""
    TASK = 64
    """A new run takes it from `init_from` on the same environment."""
    ENV = 128 | TASK
    """It belongs to one environment."""
    RUNS_CODE = 256
    """It chooses what is imported, started or contacted, so a run from someone else needs trust."""
    PLAYERS = 512 | RUNS_CODE
    """It names other runs or scripts."""
    IMITATION = 1024
    """`imitate` takes it."""
    SEARCH = 2048
    """`tune` can search it."""


def _setting(group: str, default: Any, kind: Kind, text: str, tags: Tag = Tag.NONE, needs: str = "") -> Any:
    """Declare a field. A default of None means off, or that `resolve` chooses the value.

    `needs` lists what the setting has no effect without: `with_NAME` for another setting, an algorithm's
    module, or a condition that `diagnostics/unused_settings.py` tests.
    """
    return setting(default, kind, text, group, tags=tags, needs=tuple(needs.split()))


_run, _env = partial(_setting, "run"), partial(_setting, "environment")
_ppo, _network = partial(_setting, "PPO"), partial(_setting, "network")
_off_policy = partial(_setting, "SAC and DQN")
_agents, _workers = partial(_setting, "many agents"), partial(_setting, "workers")


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Config:
    """The settings and hyperparameters of a run: immutable, validated plain data.

    A config remembers which settings it was given, in `overrides`. Paceline chooses the others from the
    environment's spaces and agents, and from the budget. `Trainer.config` and the run's
    `config.toml` hold the chosen values. An unknown setting or an invalid value raises InputError.
    """

    algo: str | None = _run(
        None,
        choice(*ALGORITHMS),
        "The algorithm. sac (Box actions) and dqn (discrete ones) need fewer steps, and more time for each. "
        "Default: ppo for one agent, ippo for several.",
        Tag.SEARCH,
    )
    steps: int = _run(
        1_000_000,
        count(),
        "Total environment steps, rounded up to a whole batch.",
        Tag.BUDGET | Tag.IMITATION,
    )
    seed: int = _run(0, count(0), "Seed of all the run's randomness.", Tag.IMITATION)
    target_return: float | None = _run(
        None,
        number(),
        "Stop at this mean return: in evaluation if eval_every is set, else in training.",
        Tag.BUDGET,
        needs="loop",
    )
    max_seconds: float | None = _run(
        None, number(positive=True), "Stop after this many training seconds.", Tag.BUDGET, needs="loop"
    )
    checkpoint_every: int = _run(
        500_000,
        count(),
        "Most steps between checkpoints. One a minute is saved anyway.",
        Tag.OUTPUT,
        needs="loop run_folder",
    )
    keep_checkpoints: int = _run(
        3, count(), "Number of recent checkpoints to keep, besides the best.", Tag.OUTPUT, needs="run_folder"
    )
    eval_every: int | None = _run(
        None, count(), "Steps between evaluations on separate environments.", Tag.RESUMABLE, needs="episodes"
    )
    eval_episodes: int = _run(
        10, count(), "Episodes per evaluation.", Tag.RESUMABLE | Tag.IMITATION, needs="evaluation"
    )
    eval_seed: int = _run(
        1_000_000,
        count(0),
        "Seed of the validation episodes, which choose the best checkpoint.",
        Tag.IMITATION,
        needs="evaluation",
    )
    eval_stochastic: bool = _run(False, SWITCH, "Sample actions in validation, and by default afterwards.")
    final_eval: bool = _run(
        True,
        SWITCH,
        "End by measuring which checkpoint and way of acting to ship, in about 5% more steps.",
        Tag.RESUMABLE | Tag.IMITATION,
        needs="episodes",
    )
    eval_opponent: str | None = _run(
        None,
        TEXT,
        "The opponent in evaluation: `random`, `file.py:function` or a run. Default in self-play: random.",
        Tag.PLAYERS,
        needs="evaluation",
    )
    test_seed: int = _run(
        0,
        count(0),
        "Seed of the test episodes, which `paceline eval` plays.",
        Tag.RESUMABLE | Tag.IMITATION,
        needs="run_folder",
    )
    log_info: tuple[str, ...] = _run(
        (), several(TEXT), "Keys of `info` whose mean value is logged.", needs="episodes"
    )
    tensorboard: bool = _run(
        False, SWITCH, "Also write the metrics for TensorBoard.", Tag.OUTPUT, needs="loop"
    )
    track: str | None = _run(
        None,
        choice("wandb", "mlflow"),
        "Also send the settings and metrics to a tracker.",
        Tag.OUTPUT | Tag.RUNS_CODE,
        needs="loop",
    )
    label: str | None = _run(
        None, TEXT, "The run's name in reports.", Tag.OUTPUT | Tag.IMITATION, needs="run_folder"
    )

    env_args: Mapping[str, Any] = _env(
        None,
        table(DATA),
        "Keyword arguments of the environment.",
        Tag.ENV | Tag.RUNS_CODE | Tag.IMITATION,
        needs="environment",
    )
    eval_env_args: Mapping[str, Any] = _env(
        None,
        table(DATA),
        "Overrides of env_args for evaluation.",
        Tag.ENV | Tag.RUNS_CODE,
        needs="evaluation",
    )
    eval_reset_options: Mapping[str, Any] = _env(
        None, table(DATA), "The `options` of resets in evaluation.", Tag.ENV, needs="evaluation"
    )
    vector: bool = _env(
        False,
        SWITCH,
        "Use the Gymnasium id's native vector environment.",
        Tag.ENV | Tag.IMITATION,
        needs="environment",
    )
    horizon: int | None = _env(
        None,
        count(),
        "Time limit in steps. Default: the environment's own limit.",
        Tag.TASK | Tag.IMITATION,
        needs="environment",
    )
    wrapper: tuple[str, ...] = _env(
        (),
        several(TEXT),
        "Wrappers around the environment, as module:Class or file.py:Class, innermost first.",
        Tag.ENV | Tag.RUNS_CODE | Tag.IMITATION,
        needs="environment",
    )
    drop_keys: tuple[str, ...] = _env(
        (), several(TEXT), "Keys of a Dict observation that the policy ignores.", Tag.NETWORK | Tag.IMITATION
    )
    critic_keys: tuple[str, ...] = _env(
        (),
        several(TEXT),
        "Keys of a Dict observation that only the critic sees.",
        Tag.INHERITED | Tag.IMITATION,
    )
    max_entities: int = _env(
        32, count(), "Most entries of a Sequence in an observation.", Tag.INHERITED | Tag.IMITATION
    )
    frame_stack: int = _env(
        1,
        count(),
        "Number of recent observations stacked as the policy's input.",
        Tag.NETWORK | Tag.IMITATION | Tag.SEARCH,
    )
    seed_each_episode: bool | None = _env(
        None,
        SWITCH,
        "Seed every reset, not only the first. Default: on, unless seeding is slow, as in ALE.",
        Tag.IMITATION,
        needs="episodes",
    )
    stagger_episodes: bool = _env(
        True,
        SWITCH,
        "Truncate first episodes at different steps, so that a batch covers a whole episode.",
        Tag.SEARCH,
    )
    compile_env: bool = _env(
        True,
        SWITCH,
        "Compile a CompiledEnv. Turn it off to debug one as plain Python.",
        Tag.MACHINE | Tag.IMITATION,
        needs="episodes",
    )
    num_envs: int | None = _env(None, count(), "Number of parallel environments. Default: 8.", Tag.SEARCH)
    rollout_steps: int | None = _env(
        None,
        count(),
        "Steps per environment between updates. Default: for a batch of 2,048, or less on a small budget.",
        Tag.SEARCH,
    )

    minibatch_size: int | None = _ppo(
        None,
        count(),
        "Most transitions per minibatch. Default: 64; 256 for convolutions, recurrence or several agents; "
        "more in a large batch.",
        Tag.IMITATION | Tag.SEARCH,
    )
    epochs: int | None = _ppo(
        None,
        count(),
        "Passes over each batch. Default: 10; 4 for images, and for grids with several agents.",
        Tag.IMITATION | Tag.SEARCH,
        needs="on_policy",
    )
    learning_rate: float | None = _ppo(
        None,
        number(0),
        "Adam's learning rate, which desired_kl may lower. Default: 1e-3; 3e-4 for images.",
        Tag.IMITATION | Tag.SEARCH,
    )
    desired_kl: float | None = _ppo(
        None,
        number(0),
        "Lower the learning rate while an update's KL exceeds this. 0 is off. Default: 0.35 / √updates, "
        "and at least 0.01.",
        Tag.SEARCH,
        needs="ppo",
    )
    schedule: str = _ppo(
        "linear",
        choice("linear", "constant"),
        "Learning-rate schedule: linear decay to 0, or constant.",
        Tag.SEARCH,
    )
    schedules: Mapping[str, Points] = _ppo(
        None,
        SCHEDULES,
        "Values of learning_rate, clip_range or entropy_coef by steps, joined by lines: "
        "entropy_coef=0:0.02,500k:0.",
        Tag.SEARCH,
    )
    gamma: float | None = _ppo(
        None,
        number(0, 1),
        "Discount factor. Default: 0.99.",
        Tag.SEARCH,
    )
    gae_lambda: float | None = _ppo(
        None, number(0, 1), "GAE's λ. Default: 0.9.", Tag.SEARCH, needs="on_policy"
    )
    adapt_discount: bool | None = _ppo(
        None,
        SWITCH,
        "Raise gamma if episodes terminate, most if they are short. Default: on, unless you set gamma.",
        Tag.SEARCH,
        needs="ppo",
    )
    recompute_advantages: bool = _ppo(
        True,
        SWITCH,
        "Estimate advantages and returns again, halfway through the epochs.",
        Tag.SEARCH,
        needs="ppo",
    )
    clip_range: float = _ppo(
        0.2, number(positive=True), "PPO clips the probability ratio to 1 ± this.", Tag.SEARCH, needs="ppo"
    )
    value_clip: float = _ppo(
        0.0, number(0), "Clip range of the normalised value in an update. 0 is off.", Tag.SEARCH, needs="ppo"
    )
    entropy_coef: float | None = _ppo(
        None,
        number(0),
        "Weight of the entropy bonus. In a mixed action, only discrete parts earn it. Default: 0.01; 0 for "
        "Box actions; 0.15 in turn-based self-play.",
        Tag.SEARCH,
        needs="on_policy",
    )
    novelty_coef: float = _ppo(
        1.0,
        number(0),
        "Weight of the novelty bonus, while the reward shows nothing to aim for. 0 is off.",
        Tag.SEARCH,
        needs="ppo",
    )
    cost_limit: float | None = _ppo(
        None, number(), "Keep the mean episode sum of info['cost'] under this.", Tag.TASK | Tag.IMITATION
    )
    critic_warmup: int | None = _ppo(
        None,
        count(0),
        "First updates in which only the critic learns. Default: 0; up to 10 if init_from has no critic.",
        Tag.SEARCH,
        needs="critic",
    )
    value_coef: float = _ppo(0.5, number(0), "Weight of the value loss.", Tag.SEARCH, needs="ppo")
    max_grad_norm: float = _ppo(
        0.5, number(0), "Clip each network's gradient to this norm. 0 is off.", Tag.IMITATION | Tag.SEARCH
    )
    target_kl: float = _ppo(
        0.0,
        number(0),
        "Skip the remaining epochs once the KL exceeds this. 0 is off.",
        Tag.SEARCH,
        needs="ppo",
    )
    value_target: str = _ppo(
        "lambda",
        choice("lambda", "return"),
        "Train the critic on the λ-return or the discounted return.",
        Tag.SEARCH,
        needs="ppo",
    )
    bootstrap_truncated: bool = _ppo(
        True, SWITCH, "Bootstrap from the final observation on truncation.", Tag.SEARCH
    )
    normalize_advantages: bool = _ppo(
        True, SWITCH, "Standardise the advantages of each batch.", Tag.SEARCH, needs="on_policy"
    )
    normalize_returns: bool = _ppo(
        True, SWITCH, "Train the critic on standardised returns.", Tag.SEARCH, needs="ppo"
    )
    center_values: bool = _ppo(
        True, SWITCH, "Shift the values so that their mean is that of their targets.", Tag.SEARCH, needs="ppo"
    )
    normalize_observations: bool = _ppo(
        True,
        SWITCH,
        "Standardise Box observations by running statistics.",
        Tag.INHERITED | Tag.IMITATION | Tag.SEARCH,
        needs="box_observations",
    )
    scale_by_nonzero: bool = _ppo(
        True,
        SWITCH,
        "Scale a Box observation by its nonzero values, so that rare ones are not magnified.",
        Tag.INHERITED | Tag.IMITATION | Tag.SEARCH,
        needs="box_observations",
    )
    observation_clip: float = _ppo(
        10.0,
        number(positive=True),
        "Clip standardised observations to ± this. Without normalize_observations, only if you set it.",
        Tag.IMITATION | Tag.SEARCH,
        needs="box_observations",
    )
    outlier_clip: float = _ppo(
        30.0,
        number(0),
        "Standard deviations at which rewards and the running statistics clip outliers. 0 is off.",
        Tag.IMITATION | Tag.SEARCH,
    )

    updates_per_step: float | None = _off_policy(
        None,
        number(positive=True),
        "Gradient steps for each new transition. Default: 1.",
        Tag.SEARCH,
        needs="off_policy",
    )
    replay_size: int | None = _off_policy(
        None,
        count(1, 10**9),
        "Most rows in each policy's replay buffer. Default: a million, or as many as 2 GB hold.",
        Tag.SEARCH,
        needs="off_policy",
    )
    learning_starts: int | None = _off_policy(
        None,
        count(0),
        "Transitions before the first gradient step. Default: 2% of steps, from 200 to 5,000.",
        Tag.SEARCH,
        needs="off_policy",
    )
    n_step: int | None = _off_policy(
        None,
        count(),
        "Rewards in a target, before it bootstraps. Default: 3.",
        Tag.SEARCH,
        needs="off_policy",
    )
    value_bins: int | None = _off_policy(
        None,
        count(),
        "Bins of the critic's distribution of values. 1 is a plain scalar critic. Default: 64.",
        Tag.NETWORK | Tag.SEARCH,
        needs="off_policy",
    )
    actor_every: int = _off_policy(
        2, count(), "Gradient steps of the critics for each of the actor.", Tag.SEARCH, needs="sac"
    )
    hindsight: bool | None = _off_policy(
        None,
        SWITCH,
        "Also learn as if what was achieved later had been the goal. Default: on, for an environment with "
        "achieved_goal, desired_goal and compute_reward.",
        Tag.SEARCH,
        needs="off_policy",
    )
    target_rate: float = _off_policy(
        0.01,
        number(0, 1),
        "How far a target network moves to its critic in each gradient step.",
        Tag.SEARCH,
        needs="off_policy",
    )

    hidden: tuple[int, ...] = _network(
        (64, 64),
        several(count()),
        "Hidden layer sizes of actor and critic.",
        Tag.NETWORK | Tag.IMITATION | Tag.SEARCH,
        needs="built_in_layers",
    )
    critic_hidden: tuple[int, ...] | None = _network(
        None,
        several(count()),
        "Hidden layer sizes of the critic. Default: the same as hidden.",
        Tag.NETWORK | Tag.IMITATION | Tag.SEARCH,
        needs="critic",
    )
    activation: str = _network(
        "tanh",
        choice("tanh", "relu", "elu"),
        "The hidden layers' activation.",
        Tag.NETWORK | Tag.IMITATION | Tag.SEARCH,
        needs="built_in_layers hidden_layers",
    )
    layer_norm: bool = _network(
        False,
        SWITCH,
        "Layer normalisation before each hidden layer's activation.",
        Tag.NETWORK | Tag.IMITATION | Tag.SEARCH,
        needs="built_in_layers hidden_layers",
    )
    grid: str = _network(
        "auto",
        choice("auto", "conv", "flat"),
        "Read boards and tile maps with 3×3 convolutions, or flattened. auto: by their shape and dtype.",
        Tag.NETWORK | Tag.IMITATION | Tag.SEARCH,
    )
    initial_std: float = _network(
        0.6,
        number(positive=True),
        "Initial standard deviation of Box actions, in half-widths of their bounds.",
        Tag.IMITATION | Tag.SEARCH,
        needs="box_actions on_policy",
    )
    recurrent: str | None = _network(
        None,
        choice("gru", "lstm"),
        "Use a recurrent actor and critic (GRU or LSTM).",
        Tag.NETWORK | Tag.IMITATION | Tag.SEARCH,
    )
    recurrent_size: int = _network(
        64,
        count(),
        "Hidden units of the recurrent layer.",
        Tag.NETWORK | Tag.IMITATION | Tag.SEARCH,
        needs="with_recurrent",
    )
    chunk_length: int = _network(
        16,
        count(),
        "Maximum steps of backpropagation through time.",
        Tag.IMITATION | Tag.SEARCH,
        needs="with_recurrent",
    )
    share_encoder: bool = _network(
        True,
        SWITCH,
        "Actor and critic share the CNN or your own encoder.",
        Tag.NETWORK | Tag.IMITATION | Tag.SEARCH,
        needs="encoder",
    )
    backend: str = _network(
        "auto",
        choice("auto", "compiled", "torch"),
        "What runs the networks. auto: compiled where possible.",
        Tag.IMITATION,
    )
    device: str = _network(
        "auto",
        choice("auto", "cpu", "cuda", "mps"),
        "Device of the torch backend.",
        Tag.MACHINE | Tag.IMITATION,
    )
    bfloat16: bool = _network(
        False,
        SWITCH,
        "Train the critics' wide layers in bfloat16, where the CPU is faster so. sac turns it on.",
        needs="critic",
    )
    threads: int | None = _network(
        None,
        count(),
        "Threads that learn, and that step compiled environments. Default: one per core.",
        Tag.MACHINE | Tag.IMITATION,
    )

    sharing: str = _agents(
        "auto",
        choice("auto", "none", "all"),
        "Which agents share a policy. auto: those with the same spaces and name, but for a trailing number.",
        Tag.IMITATION | Tag.SEARCH,
        needs="several_agents",
    )
    policy_map: Mapping[str, str] = _agents(
        None, table(TEXT), "Agent to policy name. `bot` covers `bot_0`.", Tag.IMITATION
    )
    frozen: Mapping[str, str] = _agents(
        None,
        table(TEXT),
        "Policies that do not learn: name to `random`, `file.py:function` or a run.",
        Tag.PLAYERS,
        needs="episodes",
    )
    roster: tuple[str, ...] = _agents(
        (),
        several(TEXT),
        "All agents, if there is no `possible_agents`.",
        Tag.IMITATION,
        needs="several_agents",
    )
    agent_identity: bool = _agents(
        False,
        SWITCH,
        "Give a shared policy the agent's one-hot identity.",
        Tag.NETWORK | Tag.IMITATION | Tag.SEARCH,
    )
    teams: Mapping[str, str] = _agents(
        None,
        table(TEXT),
        "Agent to the name of its side. Default: its name without a trailing number.",
        Tag.TASK,
        needs="episodes several_agents",
    )
    team_reward: bool = _agents(
        False,
        SWITCH,
        "Train every agent on the sum of all rewards; with teams or self_play, of its side's.",
        Tag.SEARCH,
        needs="episodes several_agents",
    )
    self_play: bool = _agents(
        False, SWITCH, "Train one policy against itself and its past snapshots.", needs="episodes"
    )
    pool_opponent: tuple[str, ...] = _agents(
        (),
        several(TEXT),
        "Further opponents in the self-play pool: `file.py:function` or a run.",
        Tag.PLAYERS,
        needs="with_self_play",
    )
    pool_size: int = _agents(
        8, count(), "Number of past snapshots in the self-play pool.", Tag.SEARCH, needs="with_self_play"
    )
    pool_every: int = _agents(
        10, count(), "Updates between additions to the self-play pool.", Tag.SEARCH, needs="with_self_play"
    )
    pool_share: float = _agents(
        0.5, number(0, 1), "Fraction of episodes played against the pool.", Tag.SEARCH, needs="with_self_play"
    )

    workers: int | None = _workers(
        None,
        count(0),
        "Rollout workers; 0 samples in the trainer. Default: one per core, if that is faster.",
        Tag.MACHINE,
        needs="placement",
    )
    worker_kind: str = _workers(
        "process", choice("process", "thread"), "How each worker is run.", Tag.MACHINE, needs="placement"
    )
    worker_timeout: float = _workers(
        120.0,
        number(positive=True),
        "Seconds without a step after which a worker is restarted.",
        Tag.MACHINE,
        needs="placement supervised_workers",
    )
    max_restarts: int = _workers(
        3,
        count(0),
        "Restarts of one worker before the run saves and stops.",
        Tag.MACHINE,
        needs="placement supervised_workers",
    )
    max_lag: int | None = _workers(
        None,
        count(0),
        "Maximum policy lag, in updates. Above 0, sampling overlaps learning. Default: 0; 2 when serving.",
        Tag.SEARCH,
    )
    inference: str = _workers(
        "auto",
        choice("auto", "local", "server"),
        "Where workers' actions are computed. auto: an inference server on a GPU, else in each worker.",
        Tag.MACHINE,
        needs="placement",
    )
    ray: str | None = _workers(
        None,
        ADDRESS,
        "Run the workers on Ray: an address, `auto` or `local`.",
        Tag.MACHINE | Tag.RUNS_CODE,
        needs="placement",
    )
    worker_cpus: float = _workers(
        1.0, number(0), "CPUs that Ray reserves for each worker.", Tag.MACHINE, needs="placement with_ray"
    )
    worker_gpus: float = _workers(
        0.0, number(0), "GPUs that Ray reserves for each worker.", Tag.MACHINE, needs="placement with_ray"
    )

    @property
    def overrides(self) -> dict[str, Any]:
        """The settings that were given, by name, even those that were given their default value."""
        return {name: getattr(self, name) for name in FIELDS if name in vars(self)["_given"]}

    def replace(self, **changes: Any) -> Self:
        """Return a copy with some settings changed. They count as given.

        Args:
            **changes: New values, by the name of the setting.

        Raises:
            InputError: A setting is unknown or a value is invalid.
        """
        return _with_values(self, changes, is_given=True)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Config) and decided(self) == decided(other)

    def __hash__(self) -> int:
        return hash(tuple(decided(self)))

    def __repr__(self) -> str:
        return f"Config({', '.join(f'{name}={value!r}' for name, value in decided(self).items())})"


class Settings(Config):
    """A config in which every setting is decided. None now means off, or a choice made at each start."""

    algo: str
    seed_each_episode: bool
    num_envs: int
    rollout_steps: int
    minibatch_size: int
    epochs: int
    learning_rate: float
    desired_kl: float
    gamma: float
    gae_lambda: float
    adapt_discount: bool
    entropy_coef: float
    max_lag: int
    updates_per_step: float
    replay_size: int
    learning_starts: int
    n_step: int
    """These four are None with PPO."""

    @property
    def batch_steps(self) -> int:
        """The environment steps between two updates."""
        return self.num_envs * self.rollout_steps


AnyConfig = TypeVar("AnyConfig", bound=Config)

FIELDS = {field.name: field for field in dataclasses.fields(Config)}
DISCOUNTS = ("gamma", "gae_lambda")


def is_off_policy(config: Config) -> bool:
    return config.algo in OFF_POLICY_ALGORITHMS


def setting_that_needs_ppo(config: Config) -> str | None:
    """Return the name of a setting that is on, and that SAC and DQN refuse."""
    return next((name for name in ("recurrent", "self_play") if getattr(config, name)), None)


def has_many_agents(config: Config) -> bool:
    """Return whether a `Learner` waits for its agents to be registered."""
    if is_off_policy(config):
        return bool(config.policy_map or config.roster or "sharing" in config.overrides)
    return config.algo in ("ippo", "mappo")


def usable_lag(settings: Settings) -> int:
    """Return how many updates old a transition may be when it arrives. Off-policy, none is ever stale."""
    return _ANY_LAG if is_off_policy(settings) else settings.max_lag


def tagged(tag: Tag) -> list[str]:
    """Return the names of the settings that have this tag."""
    return [name for name, field in FIELDS.items() if tag in field.metadata["tags"]]


def needing(need: str) -> list[str]:
    """Return the names of the settings that have no effect without this."""
    return [name for name, field in FIELDS.items() if need in field.metadata["needs"]]


def declared_default(name: str) -> Any:
    field = FIELDS[name]
    return {} if field.metadata["kind"].shape == "table" else field.default


def decided(config: Config) -> dict[str, Any]:
    """Return the settings that were given or have been chosen, by name."""
    return {name: getattr(config, name) for name in FIELDS if name in vars(config)["_decided"]}


def changed(config: Config) -> dict[str, Any]:
    """Return the settings whose values are not their declared defaults, by name."""
    return {name: value for name, value in decided(config).items() if value != declared_default(name)}


def with_chosen(config: AnyConfig, **values: Any) -> AnyConfig:
    """Return a copy with values that Paceline has chosen. Unlike with `replace`, they do not become given."""
    return _with_values(config, values, is_given=False)


def as_config(config: object) -> Config:
    """Validate a `config` argument. None gives the defaults."""
    if not isinstance(config, Config | None):
        raise InputError(f"config must be a paceline.Config, not {config!r:.60}.")
    return config or Config()


def as_settings(config: Config) -> Settings:
    """Return a config that has all its values as `Settings`."""
    settings = object.__new__(Settings)
    vars(settings).update(vars(config))
    return settings


def _with_values(config: AnyConfig, values: Mapping[str, Any], is_given: bool) -> AnyConfig:
    result = copy.copy(config)
    state, reopened = vars(result), set()
    for name, value in values.items():
        state[name] = _parsed(name, value)
        # None leaves a choice open, unless it turns off what `init_from` would otherwise bring.
        if value is None and not FIELDS[name].metadata["tags"] & (Tag.INHERITED | Tag.TASK):
            reopened.add(name)
    state["_decided"] = (state["_decided"] | set(values)) - reopened
    state["_given"] = (state["_given"] | set(values if is_given else ())) - reopened
    _check_together(result)
    return result


def _parsed(name: str, value: Any) -> Any:
    if name not in FIELDS:
        names = {known: repr(known) for known in FIELDS}
        raise InputError(f"There is no setting {name!r}.{advice_for(name, names) or suggest(name, names)}")
    return checked_field(FIELDS[name], value)


def _check_together(config: Config) -> None:
    if config.workers and config.num_envs and config.workers > config.num_envs:
        raise InputError(
            f"{config.workers} workers cannot share {config.num_envs} environments. "
            "Lower workers or raise num_envs."
        )
    if config.ray and config.workers == 0:
        raise InputError("ray needs workers, but workers is 0. Raise workers or leave ray out.")
    if both := [key for key in config.critic_keys if key in config.drop_keys]:
        raise InputError(f"{both[0]!r} is in both drop_keys and critic_keys. Keep it in one.")
    if is_off_policy(config) and (name := setting_that_needs_ppo(config)):
        instead = ", or frame_stack in its place" if name == "recurrent" else ""
        raise InputError(f"{name} does not work with algo {config.algo}. Use ppo{instead}.")
    if config.self_play and (config.policy_map or config.frozen or config.sharing == "none"):
        raise InputError('self_play cannot be combined with policy_map, frozen or sharing="none".')


@wraps(Config.__init__)  # So that help() and editors show every setting.
def _initialize(config: Config, **settings: Any) -> None:
    defaults = {name: declared_default(name) for name in FIELDS}
    vars(config).update(defaults, _given=frozenset(), _decided=frozenset())
    if isinstance(config, Settings):  # `dataclasses.replace` passes all of them, given or not.
        vars(config).update(vars(with_chosen(config, **settings)))
        settings = changed(config)
    vars(config).update(vars(config.replace(**settings)))


class _DecidedFields:
    """Hides a config's open settings from `dataclasses.replace`, which would pass them on as given."""

    def __get__(self, config: Config | None, owner: type) -> dict[str, dataclasses.Field[Any]]:
        if config is None or isinstance(config, Settings):
            return FIELDS
        return {name: FIELDS[name] for name in decided(config)}


Config.__init__ = _initialize  # type: ignore[assignment]
Config.__dataclass_fields__ = _DecidedFields()  # type: ignore[assignment]
Config.__doc__ = f"{inspect.getdoc(Config)}\n\nArgs:" + "".join(
    f"\n    {name}: {field.metadata['help']}" for name, field in FIELDS.items()
)
