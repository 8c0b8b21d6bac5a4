"""SAC and DQN from a dataset, from a clone and from an earlier run."""

from functools import partial

import gymnasium
import minari
import numpy as np
import pytest
from minari.data_collector import EpisodeBuffer
from torch import nn

import paceline
from paceline.cli import main
from paceline.policy import network_of
from paceline.tuning.plan import plan_search
from tests.exporting.policies import described
from tests.games import bits, trained
from tests.off_policy.tasks import quick
from tests.probes import LINE, Probe

ENVS = {"sac": "Pendulum-v1", "dqn": "CartPole-v1"}
both = pytest.mark.parametrize("algo", ENVS)


class Lock(Probe):
    """Pays only if each of its 16 actions is the parity of its step."""

    def __init__(self):
        super().__init__(16, observation_space=gymnasium.spaces.Discrete(17), observe=int)

    def step(self, action):
        is_right = action == self.steps % 2
        step, _, is_over, _, _ = super().step(action)
        return step, float(is_right and is_over), is_over or not is_right, False, {}


def solution(**changes):
    steps = np.arange(16)
    fields = {"observations": steps, "actions": steps % 2, "rewards": 1.0 * (steps == 15)}
    return paceline.Trajectory(**fields | changes)


@pytest.mark.learns
@pytest.mark.parametrize("frame_stack", [1, 3])
def test_one_recorded_episode_teaches_what_exploration_does_not_find(frame_stack):
    config = quick("dqn", steps=3000, gamma=0.9, learning_rate=3e-3, frame_stack=frame_stack)
    returns = [
        paceline.evaluate(trained(Lock, config, dataset=dataset).policy(), Lock, episodes=1).mean_return
        for dataset in ([solution()], None)
    ]
    assert returns == [1, 0]


def test_a_resume_needs_no_dataset_again(tmp_path):
    config = quick("dqn", schedule="constant", replay_size=200, steps=512, checkpoint_every=64)
    trained(Lock, config.replace(steps=384), tmp_path, dataset=[solution()])
    with paceline.Trainer.resume(tmp_path, Lock, steps=512) as trainer:
        trainer.train()
    assert bits(trainer.policy()) == bits(trained(Lock, config, dataset=[solution()]).policy())


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_command_takes_a_minari_dataset_with_its_endings(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    seen, env = np.linspace(0, 1, 18, dtype=np.float32).reshape(6, 3), gymnasium.make("Pendulum-v1")
    flags = {"terminations": [False] * 5, "truncations": [False] * 4 + [True]}
    episode = EpisodeBuffer(observations=seen, actions=np.float32([[1.5]] * 5), rewards=[-1.0] * 5, **flags)
    spaces = {"observation_space": env.observation_space, "action_space": env.action_space}
    minari.create_dataset_from_buffers("pendulum/pushed-v0", [episode] * 3, **spaces)
    command = "train Pendulum-v1 --algo sac --steps 32 --dataset pendulum/pushed-v0 --out"
    assert main([*command.split(), str(tmp_path / "run")]) == 0
    with paceline.Trainer.resume(tmp_path / "run") as trainer:
        replay = trainer._state.policies["default"].replay
    drawn = replay.returns(np.array([16]), 3, 0.5)
    assert (replay.pinned, drawn.discounts, replay.columns["actions"][16]) == (18, 0.5, 0.75)
    assert (replay.columns["observations"][drawn.next_rows] == seen[-1]).all()


@pytest.mark.parametrize(
    ("env", "config", "dataset", "message"),
    [
        (Lock, paceline.Config(), [solution()], "needs algo sac or dqn"),
        (Lock, quick("dqn"), [], "no episode"),
        (Lock, quick("dqn"), [solution(trainable=np.zeros(16))], "no trainable step"),
        (
            Lock,
            quick("dqn"),
            [solution(), solution(actions=np.arange(16))],
            "Episode 1 of the dataset, step 2",
        ),
        (Lock, quick("dqn"), [solution(ending="truncated")], "final_observation is missing"),
        (
            partial(Probe, action_space=gymnasium.spaces.Box(-1, 1, (1,))),
            quick("sac"),
            [paceline.Trajectory(observations=[[0]], actions=[[100]], rewards=[0])],
            "other units",
        ),
    ],
)
def test_a_dataset_that_does_not_fit_is_refused_and_nothing_is_written(
    env, config, dataset, message, tmp_path
):
    with pytest.raises(paceline.InputError, match=message):
        paceline.Trainer(env, config, tmp_path / "run", dataset=dataset)
    assert not (tmp_path / "run").exists()


@both
@pytest.mark.parametrize("value_bins", [1, 64])
def test_a_policy_of_ppo_acts_the_same_in_the_new_networks_and_goes_on_learning(algo, value_bins, tmp_path):
    parent = trained(ENVS[algo], paceline.Config(steps=2048, final_eval=False)).policy()
    config = paceline.Config(algo=algo, steps=512, value_bins=value_bins, minibatch_size=8)
    with paceline.Trainer(ENVS[algo], config, tmp_path, init_from=parent) as trainer:
        for observation in np.random.default_rng(0).normal(0, 0.1, (5, parent.observation_space.shape[0])):
            before, after = (described(each, observation) for each in (parent, trainer.policy()))
            np.testing.assert_allclose(after.log_probs, before.log_probs, atol=1e-3)
            np.testing.assert_allclose([after.mean, after.std], [before.mean, before.std], atol=1e-5)
            assert trainer.policy().act(observation) == pytest.approx(parent.act(observation))
        trainer.train()
    with paceline.Trainer.resume(tmp_path, steps=544) as trainer:
        assert trainer.train()["gradient_steps"] == 344


def test_an_inherited_actor_waits_for_its_new_critics():
    parent = trained("Pendulum-v1", paceline.Config(steps=256)).policy()
    config = paceline.Config(
        algo="sac", steps=100_000, learning_starts=0, minibatch_size=8, critic_hidden=(8,)
    )

    class Moves(paceline.Callback):
        def on_update(self, trainer, metrics):
            if (
                trainer.policy().snapshot.weights["actor.0.bias"] != parent.snapshot.weights["actor.0.bias"]
            ).any():
                trainer.stop()

    steps = trained("Pendulum-v1", config, init_from=parent, callbacks=[Moves()]).metrics["gradient_steps"]
    assert 5000 < steps < 5100


@both
def test_an_earlier_run_brings_its_algorithm_and_its_critics(algo, tmp_path):
    parent = trained(ENVS[algo], quick(algo, value_bins=9), tmp_path).policy()
    with paceline.Trainer(ENVS[algo], paceline.Config(steps=256), init_from=tmp_path) as trainer:
        assert (trainer.config.algo, trainer.config.value_bins) == (algo, 9)
        assert bits(trainer.policy())[0]["weights"] == bits(parent)[0]["weights"]
        assert trainer.train()["gradient_steps"]
    with pytest.raises(paceline.InputError, match=f"was trained with {algo}"):
        paceline.Trainer(ENVS[algo], paceline.Config(algo="ppo"), init_from=tmp_path)


def test_an_encoder_that_an_inherited_actor_shares_waits_for_the_new_critics_too():
    parent = trained(
        "Pendulum-v1", paceline.Config(steps=256, normalize_observations=False), encoder=nn.Linear(3, 8)
    ).policy()
    config = paceline.Config(algo="sac", steps=64, learning_starts=0, minibatch_size=8, critic_hidden=(8,))
    actions = [
        trained("Pendulum-v1", config.replace(critic_warmup=warmup), init_from=parent).policy().act([1, 0, 1])
        for warmup in (2, 1)
    ]
    assert [action == pytest.approx(parent.act([1, 0, 1]), abs=1e-7) for action in actions] == [True, False]


@both
def test_a_policy_without_its_run_still_brings_its_algorithm(algo):
    bare = paceline.Policy(network_of(trained(ENVS[algo], quick(algo, value_bins=9)).policy()))
    assert trained(ENVS[algo], paceline.Config(steps=32), init_from=bare).config.algo == algo


def test_dqn_drops_the_keys_that_only_its_parents_critic_saw():
    space = gymnasium.spaces.Dict(seen=LINE, hidden=LINE)
    env = partial(Probe, observation_space=space, observe=lambda step: {"seen": [step], "hidden": [0]})
    parent = trained(env, paceline.Config(steps=256, critic_keys=["hidden"])).policy()
    assert trained(env, paceline.Config(algo="dqn", steps=32), init_from=parent).config.drop_keys == (
        "hidden",
    )


def test_a_search_starts_from_the_settings_of_a_run(tmp_path, caplog):
    usual = {"hidden": (64, 64), "activation": "tanh", "layer_norm": False, "max_grad_norm": 0.5}
    first = trained("CartPole-v1", quick("dqn", **usual), tmp_path).config
    planned = plan_search("CartPole-v1", None, tmp_path / "config.toml", None, {}).settings
    assert [getattr(planned, name) for name in usual] == [getattr(first, name) for name in usual]
    assert "with algo dqn" not in caplog.text
