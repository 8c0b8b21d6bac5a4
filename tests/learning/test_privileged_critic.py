"""What only the critic sees: keys of the observation, and a single agent's state."""

from functools import partial

import gymnasium
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from pettingzoo import ParallelEnv

import paceline
from paceline.cli import main
from tests.learning.lottery import SEEN, SPACE, Lottery, draw, pay
from tests.probes import Probe, small, trained


class Lotteries(ParallelEnv):
    """Each agent has its own secret."""

    possible_agents = ("bot_0", "bot_1")

    def observation_space(self, agent):
        return SPACE

    def action_space(self, agent):
        return Discrete(2)

    def reset(self, seed=None, options=None):
        random, self.agents = np.random.default_rng(seed), list(self.possible_agents)
        self.observations = {agent: draw(random) for agent in self.agents}
        return self.observations, {}

    def step(self, actions):
        self.agents = []
        rewards = {agent: pay(self.observations[agent], action) for agent, action in actions.items()}
        return self.observations, rewards, dict.fromkeys(actions, True), dict.fromkeys(actions, False), {}


class CompiledLottery(paceline.CompiledEnv):
    observation_space, action_space = Dict(seen=SEEN, secret=Box(-9, 9, (1,))), Discrete(2)
    state_dtype = (("luck", "f8"),)

    @staticmethod
    def start(state, params, rng):
        state["luck"] = rng.uniform(-3, 3)

    @staticmethod
    def advance(state, params, action, rng):
        return state["luck"], True

    @staticmethod
    def observe(state, params, out):
        out["secret"][0] = state["luck"]


def batch_of(make, mode=AutoresetMode.NEXT_STEP):
    return lambda num_envs: SyncVectorEnv([make] * num_envs, autoreset_mode=mode)


def settings(**changes):
    return paceline.Config(**{"steps": 3072, "num_envs": 8, "rollout_steps": 32, "workers": 0} | changes)


def explained(env, **changes):
    with paceline.Trainer(env, settings(**changes)) as trainer:
        return trainer.train()["explained_variance"]


@pytest.mark.learns
@pytest.mark.parametrize(
    ("env", "changes"),
    [
        (Lottery, {"frame_stack": 2}),
        (Lottery, {"backend": "torch"}),
        (Lottery, {"recurrent": "gru", "minibatch_size": 64}),
        (batch_of(Lottery), {"steps": 6144, "rollout_steps": 64}),
        (CompiledLottery, {}),
        (Lotteries, {"algo": "ippo"}),
        (Lotteries, {"algo": "mappo"}),
    ],
)
def test_the_critic_explains_what_its_keys_hold(env, changes):
    assert explained(env, critic_keys="secret", **changes) > 0.9


def test_the_entropy_is_logged_while_the_critic_warms_up():
    metrics = trained(Lottery, critic_warmup=99).metrics
    assert metrics["entropy"] == pytest.approx(np.log(2), rel=0.01)
    assert metrics["entropy_fraction"] > 0.99


def test_a_compiled_environment_stays_compiled_where_its_keys_are_left_out(caplog):
    assert "eval_return" in trained(CompiledLottery, critic_keys="secret", eval_every=1).metrics
    assert caplog.messages == []


@pytest.mark.learns
def test_without_the_key_it_cannot():
    assert explained(Lottery, drop_keys="secret") < 0.1


@pytest.mark.learns
def test_nothing_that_acts_needs_or_reads_the_keys(tmp_path):
    with paceline.Trainer(Lottery, settings(critic_keys="secret"), tmp_path) as trainer:
        trainer.train()
    policy, seen = paceline.load(tmp_path), np.float32([0.8])
    assert policy.observation_space == Dict(seen=SEEN)
    assert policy.act({"seen": seen}) == policy.act({"seen": seen, "secret": "anything"}) == 1
    assert policy.act_batch({"seen": np.float32([[0.8], [-0.8]])}).tolist() == [1, 0]
    deployed = partial(Probe, observation_space=Dict(seen=SEEN), observe=lambda _: {"seen": seen})
    assert paceline.evaluate(policy, deployed, 1).mean_length == 3

    paceline.export(policy, tmp_path / "policy.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    (only,) = session.get_inputs()
    assert session.run(None, {only.name: seen[None]})[0].ravel().tolist() == [1]

    values = [policy.value({"seen": seen, "secret": {"luck": [2], "kind": kind}}) for kind in (1, 2, 3)]
    assert values == pytest.approx([3, 7, 3], abs=0.6)
    with pytest.raises(paceline.InputError, match="key 'secret'"):
        policy.value({"seen": seen})


@pytest.mark.learns
def test_a_sampler_and_trajectories_bring_the_keys_to_a_learner():
    config = paceline.Config(critic_keys="secret", schedule="constant")
    with paceline.Learner(SPACE, Discrete(2), config, update_steps=256) as learner:
        for _ in range(6):
            with paceline.Sampler(Lottery, learner.policy(), seed=learner.version) as sampler:
                for segment in sampler.collect(256):
                    learner.receive(segment)
            learner.apply(learner.update())
        random = np.random.default_rng(0)
        for observation in (draw(random) for _ in range(256)):
            fields = {"actions": [0], "rewards": [pay(observation, 0)], "log_probs": [-0.7]}
            learner.receive(paceline.Trajectory(observations=[observation], version=6, **fields))
        (metrics,) = learner.apply(learner.update()).values()
    assert metrics["explained_variance"] > 0.85


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--critic-keys", "secrets"], "critic_keys names 'secrets'"),
        (["--critic-keys", "secret", "seen"], "leaves the actor nothing"),
        (["--critic-keys", "secret", "--drop-keys", "secret"], "in both"),
    ],
)
def test_bad_keys(flags, words, tmp_path, capsys):
    assert main(["train", f"{__name__}:Lottery", "--out", str(tmp_path), *flags]) == 2
    assert words in capsys.readouterr().err


def test_a_bad_value_of_a_key_is_named():
    def observe(step):
        return {"seen": [0], "secret": {"luck": [np.nan if step == 2 else 0], "kind": 1}}

    with pytest.raises(paceline.EnvError, match=r"step 2: observation\['secret'\]\['luck'\] is nan"):
        trained(partial(Probe, observation_space=SPACE, observe=observe), critic_keys="secret.luck")


class InInfo(gymnasium.Env):
    """Two steps, each paid a number that only the state shows."""

    observation_space, action_space = SEEN, Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = 2
        return np.zeros(1, np.float32), self._next()

    def step(self, action):
        reward, self.left = self.luck, self.left - 1
        return np.zeros(1, np.float32), reward, not self.left, False, self._next()

    def _next(self):
        self.luck = self.np_random.normal()
        return {"state": np.array([self.luck, self.left])}


class InMethod(InInfo):
    def state(self):
        return {"luck": self.luck, "left": self.left}

    def _next(self):
        super()._next()
        return {}


class InSource(paceline.Source):
    def __init__(self, num_envs):
        super().__init__(num_envs, SEEN, Discrete(2))
        self.envs, self.results = [InInfo() for _ in range(num_envs)], {}

    def reset(self, envs, seeds, options):
        for env, seed in zip(envs.tolist(), seeds.tolist(), strict=True):
            observation, info = self.envs[env].reset(seed=seed)
            self.results[env] = observation, 0.0, False, False, info

    def send(self, envs, actions):
        self.results |= {env: self.envs[env].step(0) for env in envs.tolist()}

    def receive(self):
        results, self.results = self.results, {}
        *columns, infos = zip(*results.values(), strict=True)
        return self.report(list(results), *map(np.array, columns), infos=infos)


@pytest.mark.learns
@pytest.mark.parametrize(
    "env",
    [
        InInfo,
        lambda: gymnasium.wrappers.TimeLimit(InMethod(), 9),
        InSource,
        *(batch_of(make, mode) for make in (InInfo, InMethod) for mode in AutoresetMode),
    ],
)
def test_mappo_gives_a_single_agents_state_to_the_critic(env):
    assert explained(env, algo="mappo", gamma=0.1) > 0.9


def test_a_single_agents_own_critic_gets_the_state():
    with paceline.Trainer(InInfo, small(algo="mappo"), critic=torch.nn.LazyLinear(1)) as trainer:
        trainer.train()
    assert trainer.policy().snapshot.weights["critic.weight"].shape == (
        1,
        1 + 2,
    )  # The observation and the state.


@pytest.mark.learns
def test_ppo_leaves_the_state_alone():
    assert explained(InInfo, gamma=0.1) < 0.1


@pytest.mark.parametrize(
    ("later", "words"), [({}, "is missing"), ({"state": [1, 2]}, "has 2 numbers, but had 1")]
)
def test_a_state_that_changes_its_form_is_named(later, words):
    with pytest.raises(paceline.EnvError, match=f"step 1: The state {words}"):
        trained(partial(Probe, info=lambda step: later if step else {"state": [1]}), algo="mappo")


def test_an_entry_named_state_that_holds_text_is_no_state(caplog):
    paceline.Trainer(partial(Probe, info=lambda _: {"state": "running"}), small(algo="mappo")).close()
    assert "algo has no effect with one agent" in caplog.text


def test_a_mappo_run_that_began_without_a_state_resumes_without(tmp_path):
    """So do those of the first release, which read no state with one agent."""
    with paceline.Trainer(Probe, small(algo="mappo"), tmp_path) as first:
        first.train()
    with_state = partial(Probe, info=lambda _: {"state": [1, 2]})
    with paceline.Trainer.resume(tmp_path, with_state, steps=first.env_steps + 1) as resumed:
        resumed.train()
    assert resumed.version == first.version + 1
    assert resumed.policy().snapshot.architecture.state_size == 0
