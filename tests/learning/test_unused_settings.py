"""Every setting takes effect, or a warning says that it cannot."""

import dataclasses

import pytest
from gymnasium.wrappers import TransformReward

import paceline
from paceline.runs.settings_file import read_config
from tests.games import Crowd, bits, tiny, trained
from tests.probes import LINE, TWO, Probe, Sign

# For each setting, a value other than the default.
CHANGES = {
    "algo": "mappo",
    "steps": 140,
    "seed": 1,
    "target_return": -1e9,
    "max_seconds": 1e-9,
    "checkpoint_every": 28,
    "keep_checkpoints": 1,
    "eval_every": 28,
    "eval_episodes": 3,
    "eval_seed": 3,
    "eval_stochastic": True,
    "eval_reset_options": {"level": 2},
    "test_seed": 3,
    "label": "mine",
    "log_info": ["missing"],
    "tensorboard": True,
    "env_args": {"length": 2},
    "eval_env_args": {"length": 2},
    "vector": True,
    "compile_env": False,
    "horizon": 2,
    "wrapper": [f"{__file__}:negated"],
    "drop_keys": ["missing"],
    "max_entities": 4,
    "frame_stack": 2,
    "num_envs": 3,
    "rollout_steps": 5,
    "minibatch_size": 5,
    "epochs": 3,
    "learning_rate": 0.1,
    "schedule": "constant",
    "gamma": 0.5,
    "gae_lambda": 0.5,
    "clip_range": 1e-5,
    "value_clip": 1e-5,
    "entropy_coef": 0.5,
    "desired_kl": 1e-12,
    "recompute_advantages": False,
    "outlier_clip": 0.5,
    "value_coef": 0.0,
    "max_grad_norm": 1e-6,
    "target_kl": 1e-12,
    "value_target": "return",
    "bootstrap_truncated": False,
    "normalize_advantages": False,
    "normalize_returns": False,
    "center_values": False,
    "normalize_observations": False,
    "observation_clip": 0.1,
    "updates_per_step": 0.5,
    "replay_size": 50,
    "learning_starts": 30,
    "n_step": 2,
    "value_bins": 7,
    "actor_every": 3,
    "hindsight": False,
    "target_rate": 0.5,
    "hidden": [3],
    "critic_hidden": [3],
    "activation": "relu",
    "layer_norm": True,
    "grid": "conv",
    "initial_std": 0.1,
    "recurrent": "gru",
    "recurrent_size": 3,
    "chunk_length": 3,
    "share_encoder": False,
    "backend": "torch",
    "sharing": "none",
    "policy_map": {"agent": "mine"},
    "frozen": {"other": "random"},
    "roster": ["agent"],
    "agent_identity": True,
    "team_reward": True,
    "self_play": True,
    "pool_size": 2,
    "pool_every": 2,
    "pool_share": 0.1,
    "worker_kind": "thread",
    "worker_timeout": 5,
    "max_restarts": 0,
    "worker_cpus": 2,
    "worker_gpus": 1,
    "critic_keys": ["missing"],
    "critic_warmup": 2,
    "cost_limit": 1,
    "schedules": {"clip_range": "0:1e-5"},
    "eval_opponent": "random",
    "teams": {"agent": "red"},
    "pool_opponent": ["random"],
}
# These say where the work is done or how it is seeded, and have tests of their own.
ELSEWHERE = {"workers", "max_lag", "inference", "ray", "device", "threads", "seed_each_episode", "track"}
ELSEWHERE |= {"bfloat16"}  # It depends on the processor.
ELSEWHERE |= {"final_eval"}  # These runs are too short for one.
# Whether these apply depends on the observations, the rewards and the episodes.
ELSEWHERE |= {"novelty_coef", "adapt_discount", "stagger_episodes", "scale_by_nonzero"}
TEAMS = {"bot": "red", "boss": "blue"}


def negated(env):
    return TransformReward(env, lambda reward: -reward)


def outcome(**settings):
    """All that a run shows of itself."""
    trainer = trained(Sign, tiny(4, horizon=3).replace(**settings))
    (learned,) = bits(trainer.policy())
    return learned | {"architecture": None}, sorted(trainer.metrics), trainer._state.policies.keys()


def test_every_setting_is_tried():
    assert CHANGES.keys() | ELSEWHERE == {field.name for field in dataclasses.fields(paceline.Config)}


@pytest.mark.parametrize("name", CHANGES)
def test_a_setting_changes_the_run_or_is_named(name, caplog):
    usual = outcome()
    assert not caplog.records
    try:
        changed = outcome(**{name: CHANGES[name]})
    except paceline.InputError:
        return
    assert (changed != usual) != (name in caplog.text)


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        ("Pendulum-v1", {"initial_std": 0.2, "observation_clip": 5, "eval_every": 28, "eval_episodes": 1}),
        (Crowd, {"algo": "mappo", "sharing": "none", "team_reward": True, "label": "mine"}),
        (Crowd, {"sharing": "none", "policy_map": {"boss": "blue"}}),
        ("classic/tictactoe-v3", {"self_play": True, "pool_size": 2, "keep_checkpoints": 1}),
        (lambda: Probe(info=lambda step: {"late": 1} if step == 3 else {}), {"log_info": ["late"]}),
    ],
)
def test_settings_that_apply_get_no_warning_nor_does_a_runs_own_config(env, settings, tmp_path, caplog):
    trained(env, tiny(**settings), tmp_path / "first")
    trained(env, read_config(tmp_path / "first/config.toml"), tmp_path / "second")
    assert not caplog.records


def test_a_resume_warns_only_of_what_it_changes(tmp_path, caplog):
    trained("CartPole-v1", tiny(pool_size=2), tmp_path)
    caplog.clear()
    with paceline.Trainer.resume(tmp_path, steps=140, worker_cpus=2) as trainer:
        trainer.train()
    assert caplog.messages == ["The setting worker_cpus has no effect without ray."]


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: paceline.Learner(LINE, TWO, paceline.Config(team_reward=True)), "team_reward"),
        (lambda: paceline.Learner(LINE, TWO, paceline.Config(target_return=1)), "target_return"),
        (lambda: paceline.Learner(LINE, TWO, paceline.Config(frame_stack=4)), "frame_stack"),
        (lambda: paceline.Learner(LINE, TWO, paceline.Config(num_envs=2), update_steps=9), "num_envs"),
        (lambda: paceline.Learner(LINE, TWO, paceline.Config(policy_map={"bot": "red"})), "policy_map"),
        (lambda: paceline.Trainer(Crowd, tiny(sharing="all", policy_map=TEAMS)), "sharing"),
        (lambda: paceline.Trainer(Crowd, tiny(sharing="none"), policy_map=TEAMS), "sharing"),
        (lambda: paceline.Learner(LINE, TWO, paceline.Config(wrapper="my:Wrapper")), "wrapper"),
        (lambda: paceline.Learner(LINE, TWO, paceline.Config(max_entities=4)), "max_entities"),
        (lambda: paceline.Learner(LINE, TWO, paceline.Config(algo="ippo", max_entities=4)), "max_entities"),
        (lambda: paceline.Learner(LINE, TWO, paceline.Config(algo="ippo", drop_keys="name")), "drop_keys"),
        (lambda: paceline.Learner(LINE, TWO, state_space=LINE), "state_space"),
        (lambda: paceline.Learner(LINE, TWO, update_steps=9, update_episodes=2), "update_steps"),
        (lambda: paceline.Sampler(Probe, "random", deterministic=True), "deterministic"),
        (lambda: paceline.Sampler([Probe, Probe], "random", num_envs=1), "num_envs"),
        (lambda: paceline.Trainer(Probe, tiny(), eval_env=Probe), "eval_env"),
    ],
)
def test_the_parts_name_what_they_cannot_use(make, name, caplog):
    make().close()
    (message,) = caplog.messages
    assert name in message


def test_a_server_names_what_it_cannot_use(caplog):
    paceline.Server({"observation": LINE, "action": TWO}, paceline.Config(pool_size=2), port=0).close()
    assert caplog.messages == ["The setting pool_size has no effect without self_play."]


@pytest.mark.parametrize(("name", "value"), [("wrapper", "my:Wrapper"), ("drop_keys", "missing")])
def test_a_server_refuses_what_would_change_its_observations_in_vain(name, value):
    with pytest.raises(paceline.InputError, match=name):
        paceline.Server({"observation": LINE, "action": TWO}, paceline.Config(**{name: value}), port=0)


@pytest.mark.parametrize(
    ("observation", "reason"),
    [
        (LINE, "without a Sequence in the observations"),
        ({"type": "Sequence", "space": {"type": "Box", "shape": [1]}, "max_entities": 2}, "of its own"),
    ],
)
def test_a_server_names_a_max_entities_that_bounds_nothing(observation, reason, caplog):
    paceline.Server(
        {"observation": observation, "action": TWO}, paceline.Config(max_entities=4), port=0
    ).close()
    (message,) = caplog.messages
    assert "max_entities has no effect" in message
    assert reason in message


@pytest.mark.parametrize("normalized", [True, False])
def test_inherited_statistics_are_named_when_normalisation_is_off(normalized, caplog):
    parent = trained(Sign, tiny(1, normalize_observations=normalized)).policy()
    child = trained(Sign, tiny(1, normalize_observations=False), init_from=parent).policy()
    assert ("normalize_observations is off" in caplog.text) == normalized
    assert child.snapshot.observation_statistics.count == parent.snapshot.observation_statistics.count


def test_a_novelty_bonus_is_named_beside_init_from(caplog):
    paceline.Trainer(Sign, tiny(novelty_coef=3), init_from=trained(Sign, tiny()).policy()).close()
    assert caplog.messages == ["The setting novelty_coef has no effect with init_from."]
