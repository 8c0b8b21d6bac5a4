"""SAC and DQN with the rest of Paceline: workers, spaces, modules, the toolkit, the server and exports."""

import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces
from torch import nn

import paceline
from paceline.cli import main
from paceline.diagnostics.health import run_findings
from paceline.exporting import write_policy
from paceline.policy.policy import acting
from tests.backends.batches import VECTOR, image
from tests.exporting.engines import Call, answers
from tests.exporting.policies import BOARD, FOES, MIXED, SQUASHED, described, make_policy
from tests.games import Crowd, bits, trained
from tests.off_policy.tasks import ACTIONS, FORCE, Target, quick
from tests.probes import LINE, Probe, Sign

ENVS = {"sac": "Pendulum-v1", "dqn": "CartPole-v1"}
both = pytest.mark.parametrize("algo", ENVS)


def sampling(space, action_space):
    return partial(
        Probe, 5, observation_space=space, action_space=action_space, observe=lambda _: space.sample()
    )


@pytest.mark.parametrize(
    ("algo", "env"), [("sac", "Pendulum-v1"), ("sac", "paceline/Pendulum-v1"), ("dqn", Crowd)]
)
def test_any_workers_and_threads_give_the_same_bits(algo, env):
    def run(**settings):
        trainer = trained(env, quick(algo, **settings))
        return bits(*map(trainer.policy, trainer._state.policies))

    alone = run(threads=1)
    assert run(threads=3, workers=3, worker_kind="thread") == alone
    assert run(threads=2, workers=2) == alone


@both
def test_asynchronous_workers_lose_no_step(algo):
    metrics = trained(ENVS[algo], quick(algo, workers=2, worker_kind="thread", max_lag=1)).metrics
    assert (metrics["gradient_steps"], metrics["dropped_rows"]) == (metrics["env_steps"] - 64, 0)


@both
@pytest.mark.parametrize(
    ("space", "settings"),
    [
        (spaces.Dict(a=MIXED, b=FOES, c=BOARD), {"grid": "conv"}),
        (MIXED, {"frame_stack": 3}),
        (
            spaces.Dict(a=image(20, 20, 3), b=VECTOR),
            {"minibatch_size": 4, "updates_per_step": 0.1, "threads": 1},
        ),
    ],
)
def test_every_kind_of_observation_trains_and_exports(algo, space, settings, tmp_path):
    with paceline.Trainer(
        sampling(space, ACTIONS[algo]), quick(algo, steps=128, **settings), tmp_path
    ) as trainer:
        before = trainer.policy().snapshot.weights
        trainer.train()
    after = paceline.load(tmp_path).snapshot.weights
    assert [name for name in before if (before[name] == after[name]).all()] == []
    paceline.export(paceline.load(tmp_path), tmp_path / "policy.onnx")


@pytest.mark.learns
def test_sacs_critics_see_the_critic_keys():
    space = spaces.Dict(seen=LINE, prize=LINE)

    class Prize(Probe):
        def reset(self, **arguments):
            self.prize = np.float32([np.random.default_rng(arguments["seed"]).choice([-1, 1])])
            self.observe = lambda step: {"seen": np.float32([0]), "prize": self.prize}
            self.reward = lambda step, action: float(self.prize[0])
            return super().reset(**arguments)

    env = partial(Prize, 1, observation_space=space, action_space=FORCE)
    policy = trained(env, quick("sac", steps=2000, learning_rate=1e-2, critic_keys=["prize"])).policy()
    assert [policy.value({"seen": [0], "prize": [prize]}) for prize in (-1, 1)] == pytest.approx(
        [-1, 1], abs=0.1
    )


@pytest.mark.learns
@pytest.mark.parametrize("roles", [("encoder",), ("actor", "critic")])
def test_sac_trains_the_users_modules(roles):
    def mlp(*sizes):
        return nn.Sequential(nn.Linear(*sizes[:2]), nn.ReLU(), nn.Linear(*sizes[1:]))

    modules = {"encoder": mlp(1, 16, 8), "actor": mlp(1, 16, 2), "critic": mlp(2, 64, 16)}
    config = quick("sac", steps=1500, learning_rate=1e-2, value_bins=16)
    policy = trained(Target, config, **{role: modules[role] for role in roles}).policy()
    assert paceline.evaluate(policy, Target, episodes=50).mean_return > -0.35


@pytest.mark.parametrize(
    ("env", "settings", "code", "message"),
    [
        ("CartPole-v1", {"algo": "sac"}, {}, "sac needs Box actions.*Use algo dqn"),
        ("Pendulum-v1", {"algo": "dqn"}, {}, "dqn needs discrete actions.*Use algo sac"),
        (sampling(LINE, MIXED), {"algo": "sac"}, {}, "Use algo ppo"),
        ("CartPole-v1", {"algo": "dqn", "recurrent": "gru"}, {}, "recurrent does not work"),
        ("CartPole-v1", {"algo": "dqn", "self_play": True}, {}, "self_play does not work"),
        ("CartPole-v1", {"algo": "dqn"}, {"loss": lambda *_: {}}, "own loss"),
        ("CartPole-v1", {"algo": "dqn"}, {"critic": nn.Linear(4, 1)}, "cannot use your own critic"),
        ("CartPole-v1", {"algo": "dqn"}, {"actor": nn.Linear(4, 2)}, "64 value_bins for each of 2 choices"),
        (
            sampling(MIXED, ACTIONS["dqn"]),
            {"algo": "dqn", "critic_keys": ["gear"]},
            {},
            "cannot use critic_keys",
        ),
    ],
)
def test_what_does_not_work_is_refused_by_name(env, settings, code, message):
    with pytest.raises(paceline.InputError, match=message):
        paceline.Trainer(env, paceline.Config(**settings), **code)


@both
def test_only_the_settings_of_other_algorithms_are_called_unused(algo, caplog):
    paceline.Trainer(ENVS[algo], paceline.Config(algo=algo, n_step=2, max_grad_norm=1)).close()
    assert not caplog.messages
    paceline.Trainer(ENVS[algo], paceline.Config(algo=algo, epochs=3, clip_range=0.1)).close()
    paceline.Trainer(ENVS[algo], paceline.Config(n_step=2)).close()
    assert caplog.messages == [
        f"The setting epochs has no effect with algo {algo}.",
        f"The setting clip_range has no effect with algo {algo}.",
        "The setting n_step has no effect with algo ppo.",
    ]


def episode(side, action, **fields):
    return paceline.Trajectory(
        observations=[[side]], actions=[action], rewards=[float(side == action)], **fields
    )


@pytest.mark.learns
def test_a_learner_takes_old_trajectories_without_log_probs_and_resumes_exactly(tmp_path):
    def feed(learner, updates):
        for _ in range(updates):
            for number in range(64):
                learner.receive(episode(number % 2, number // 2 % 2))
            metrics = learner.apply(learner.update())["default"]
        return metrics

    config = paceline.Config(
        algo="dqn", hidden=(16,), learning_starts=0, updates_per_step=0.5, learning_rate=1e-2
    )
    with paceline.Learner(LINE, ACTIONS["dqn"], config, update_steps=64) as learner:
        assert feed(learner, 6)["gradient_steps"] == 6 * 32
        learner.save(tmp_path)
        feed(learner, 2)
    assert [learner.policy().act([side]) for side in (0, 1)] == [0, 1]
    with paceline.Learner.resume(tmp_path) as again:
        feed(again, 2)
    assert bits(again.policy()) == bits(learner.policy())


def test_a_learner_gives_agents_their_own_policies_if_sharing_is_set():
    with paceline.Learner(LINE, ACTIONS["dqn"], paceline.Config(algo="dqn", sharing="auto")) as learner:
        assert [learner.register(agent) for agent in ("red_0", "red_1", "blue")] == ["red", "red", "blue"]
        learner.receive(episode(0, 0, agent="red_1"))
        assert learner.apply(learner.update())["red"]["replay_rows"] == 2


@pytest.mark.parametrize(("algo", "env"), [("sac", Target), ("dqn", Sign)])
def test_a_server_learns_from_clients_with_a_bound_on_its_gradient_steps(algo, env, tmp_path):
    game, settings = env(), {"steps": 512, "updates_per_step": 0.25, "minibatch_size": 8}
    spaces_of_game = {"observation": game.observation_space, "action": game.action_space}
    with paceline.Server(spaces_of_game, paceline.Config(algo=algo, **settings), tmp_path, port=0) as server:
        play_while_training(server, game)
    assert server.metrics["gradient_steps"] == (server.env_steps - 200) // 4
    with paceline.Server.resume(tmp_path, steps=600, port=0) as server:
        play_while_training(server, game)
    assert server.metrics["replay_rows"] > server.env_steps >= 600


def play_while_training(server, game):
    with ThreadPoolExecutor(1) as threads, paceline.Client(server.url) as client:
        training = threads.submit(server.train)
        try:
            while not training.done():
                played, (observation, _), reward, is_over = client.episode(), game.reset(), 0.0, False
                while not is_over:
                    observation, reward, is_over, _, _ = game.step(played.step(observation, reward))
                played.end(observation, reward, terminated=True)
        finally:
            server.stop()
        training.result()


@pytest.mark.parametrize("target", ["C", "onnx", "godot-rl"])
def test_an_exported_sac_policy_samples_as_it_does(target, tmp_path):
    draws, observation = 3000, [0.3, -0.2]
    shape = {"value_bins": 3, "squashes": True, "spread": 0.3}
    policy = acting(make_policy(spaces.Box(-1, 1, (2,)), FORCE, **shape), deterministic=False)
    if target == "C":
        found = np.array(answers("C", tmp_path, [(policy, [Call(observation)] * draws)])[0], float)
    else:
        write_policy(policy, tmp_path / "policy.onnx", target)
        inputs = {"observation": observation} if target == "onnx" else {"obs": observation, "state_ins": 1}
        rows = {name: np.float32([value] * draws) for name, value in inputs.items()}
        found = onnxruntime.InferenceSession(tmp_path / "policy.onnx").run(None, rows)[0]
    expected = policy.act_batch(np.tile(observation, (50 * draws, 1)))
    assert abs(expected).max() < 1
    for limit in np.quantile(expected, [0.1, 0.5, 0.9]):
        assert (found < limit).mean() == pytest.approx((expected < limit).mean(), abs=3 / draws**0.5)


def test_a_temperature_scales_the_noise_before_tanh():
    policy = make_policy(VECTOR, SQUASHED, value_bins=3, squashes=True, spread=0.1)
    observations, gaussian = np.zeros((20_000, 5)), described(policy, np.zeros(5))
    draws = np.arctanh(policy.act_batch(observations, temperature=0.5)["steer"])
    assert (draws.mean(), draws.std()) == pytest.approx(
        (gaussian.mean[0, 2], gaussian.std[0, 2] / 2), abs=0.03
    )


def test_only_ppos_critic_is_exported(tmp_path):
    with pytest.raises(paceline.InputError, match="Only PPO's critic"):
        paceline.export(make_policy(VECTOR, FORCE, value_bins=3), tmp_path / "policy.onnx", critic=True)


@both
def test_the_commands_check_evaluate_report_and_tune(algo, tmp_path, capsys):
    run, flags = str(tmp_path / "run"), f"--algo {algo} --steps 400 --minibatch-size 8 --hidden 8".split()
    assert main(["check", ENVS[algo], *flags]) == 0
    assert main(["train", ENVS[algo], *flags, "--out", run]) == 0
    assert main(["eval", run, "--episodes", "1"]) == 0
    assert main(["report", run, "--out", str(tmp_path / "report.html")]) == 0
    page = (tmp_path / "report.html").read_text()
    assert "TD error" in page
    assert "KL divergence" not in page
    search = [
        "--trials",
        "2",
        "--jobs",
        "1",
        "--finalists",
        "1",
        "--final-seeds",
        "2",
        "--eval-episodes",
        "1",
    ]
    assert main(["tune", ENVS[algo], *flags, *search, "--out", str(tmp_path / "search")]) == 0
    assert "n_step" in (tmp_path / "search" / "search.json").read_text()
    assert "no effect" not in capsys.readouterr().err


def test_findings_name_too_few_gradient_steps_and_values_that_run_away():
    trainer = trained("CartPole-v1", quick("dqn", steps=2048, learning_starts=2000))
    assert "no_updates" in trainer.findings
    lines = [trainer.metrics | {"q_value": value, "value_limit": 10} for value in (8, -9.9)]
    assert ["values_too_large" in run_findings(trainer.config, [line]) for line in lines] == [False, True]


class Slow(Probe):
    def step(self, action):
        time.sleep(0.0011)
        return super().step(action)


def test_the_end_of_a_ppo_run_on_a_slow_simulator_suggests_an_off_policy_algorithm(caplog):
    caplog.set_level("INFO", "paceline")
    trained(partial(Slow, action_space=FORCE), paceline.Config(steps=2000, workers=0, final_eval=False))
    assert "--algo sac learns from each step many times" in caplog.text
