"""The default rollout and minibatch, which follow the number of environments and the budget of steps."""

from paceline.config import Config
from paceline.envs import EnvInfo

_DEFAULT_ENVS = 8
_USUAL_BATCH, _SMALLEST_BATCH = 2048, 256
_FEWEST_UPDATES, _AMPLE_UPDATES = 24, 200
# Advantages look no further ahead than the rollout, so it is longer where the budget allows.
_SHORTEST_ROLLOUT, _SHORT_ROLLOUT, _AMPLE_ROLLOUT = 2, 8, 32
_MINIBATCHES_A_BATCH, _MINIBATCHES_A_RUN = 32, 8000


def batch_shape(config: Config) -> tuple[int, int]:
    """`num_envs` and `rollout_steps`, as they were given or else by default."""
    return config.num_envs or _DEFAULT_ENVS, config.rollout_steps or default_rollout_steps(config)


def default_rollout_steps(config: Config) -> int:
    num_envs = config.num_envs or _DEFAULT_ENVS

    def longest_for(updates: int) -> int:
        return _power_of_two(config.steps / updates) // num_envs

    usual = max(
        _power_of_two(_USUAL_BATCH / num_envs),
        _SHORT_ROLLOUT,
        config.chunk_length if config.recurrent else 0,
        min(_AMPLE_ROLLOUT, longest_for(_AMPLE_UPDATES)),
    )
    affordable = min(usual, longest_for(_FEWEST_UPDATES))
    return max(affordable, _SMALLEST_BATCH // num_envs, _SHORTEST_ROLLOUT)


def default_minibatch_size(batch: int, steps: int, smallest: int) -> int:
    """A large batch gets larger minibatches, as far as that leaves the run enough gradient steps."""
    return max(smallest, _power_of_two(min(batch / _MINIBATCHES_A_BATCH, steps / _MINIBATCHES_A_RUN)))


def _power_of_two(most: float) -> int:
    return 1 << max(int(most).bit_length() - 1, 0)


def stagger_steps(config: Config, env_info: EnvInfo) -> int:
    """The number of steps over which first episodes should end, or 0.

    Environments that reach their time limit together give batches that each show one phase of the episode.
    Without bootstrapping, an episode that is cut short would count as one that ended there.
    """
    limit = env_info.episode_limit(config.horizon)
    is_needed = (config.num_envs or 1) > 1 and (config.rollout_steps or 1) < limit
    return limit if is_needed and env_info.restartable and config.bootstrap_truncated else 0
