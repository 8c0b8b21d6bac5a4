"""Says when SAC or DQN would suit a task better than PPO."""

from paceline.config import Settings
from paceline.config.settings import is_off_policy, setting_that_needs_ppo
from paceline.envs import EnvInfo

_SLOW_STEP_SECONDS = 1e-3  # About what SAC's learning takes for each step.


def algorithm_advice(settings: Settings, env_info: EnvInfo, step_seconds: float) -> str | None:
    """Return a suggestion if an off-policy algorithm fits, and the simulator is slow or has goals."""
    if is_off_policy(settings) or setting_that_needs_ppo(settings) or settings.algo == "mappo":
        return None
    actions = [layout.action for layout in env_info.layouts.values()]
    if not any(action.logits for action in actions):
        algo = "sac"
    elif not any(action.num_continuous for action in actions) and not settings.critic_keys:
        algo = "dqn"
    else:
        return None
    if env_info.has_goals:
        return f"This task has goals. --algo {algo} also learns from those that it reached by accident."
    if step_seconds >= _SLOW_STEP_SECONDS:
        return (
            f"A step of this simulator takes {1000 * step_seconds:,.1f} ms. --algo {algo} learns from each "
            "step many times, and usually needs far fewer than PPO."
        )
    return None
