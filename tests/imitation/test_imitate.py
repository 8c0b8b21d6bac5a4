"""Cloning a teacher or a dataset, and going on with PPO."""

import dataclasses
import json
import shlex
import tracemalloc
from functools import partial

import gymnasium
import minari
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from minari.data_collector import EpisodeBuffer

import paceline
from paceline.cli import main
from paceline.runs.folder import RunFolder
from paceline.runs.format import read_checkpoint
from tests.learning.lottery import Lottery
from tests.learning.test_privileged_critic import Lotteries
from tests.probes import LINE, Probe, Sign
from tests.reporting.test_report import report


class Ledge(paceline.CompiledEnv):
    """Follow a narrow, winding ledge to its end. Only arriving pays: 1, and more for arriving early."""

    observation_space, action_space = Box(-np.inf, np.inf, (2,)), Box(-1, 1, (2,))
    state_dtype, time_limit = (("x", "f8"), ("y", "f8"), ("steps", "i8")), 100

    @staticmethod
    def start(state, params, rng):
        state["y"] = rng.uniform(-0.03, 0.03)

    @staticmethod
    def advance(state, params, action, rng):
        state["x"] += 0.1 * action[0]
        state["y"] += 0.1 * action[1] + rng.normal(0, 0.003)
        state["steps"] += 1
        if abs(state["y"] - 0.4 * np.sin(2 * state["x"])) > 0.1:
            return 0.0, True
        return (2 - state["steps"] / 100, True) if state["x"] > 3 else (0.0, False)

    @staticmethod
    def observe(state, params, out):
        out[0], out[1] = state["x"], state["y"] - 0.4 * np.sin(2 * state["x"])


def careful(observation):
    return np.float32([0.4, 0.32 * np.cos(2 * observation[0]) - 5 * observation[1]])


def recorded(env, teacher, episodes):
    for seed in range(episodes):
        observations, actions, rewards, over = [env.reset(seed=seed)[0]], [], [], False
        while not over:
            actions.append(teacher(observations[-1]))
            observation, reward, terminated, truncated, _ = env.step(actions[-1])
            observations.append(observation)
            rewards.append(reward)
            over = terminated or truncated
        yield np.array(observations), np.array(actions), np.array(rewards)


@pytest.fixture
def minari_ledge(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    buffers = []
    for observations, actions, rewards in recorded(Ledge(), careful, 20):
        flags = {"terminations": rewards > 0, "truncations": np.zeros(len(rewards), bool)}
        buffers.append(EpisodeBuffer(observations=observations, actions=actions, rewards=rewards, **flags))
    spaces = {"observation_space": Ledge.observation_space, "action_space": Ledge.action_space}
    with pytest.warns(UserWarning):  # noqa: PT030 - of each detail that the dataset leaves out
        minari.create_dataset_from_buffers("ledge/careful-v0", buffers, **spaces)


LEDGE, STEPS = f"{__name__}:Ledge", ["--steps", "100k", "--threads", "1"]


def run_json(capsys, *arguments):
    assert main([*map(str, arguments), "--json"]) == 0
    return json.loads(capsys.readouterr().out.splitlines()[-1])


@pytest.mark.learns
def test_ppo_alone_does_not_find_the_goal(tmp_path, capsys):
    """Like a run from a clone, it has no novelty bonus. With one, two seeds in ten stumble on the goal."""
    metrics = run_json(capsys, "train", LEDGE, "--out", tmp_path, "--novelty-coef", 0, *STEPS)
    assert metrics["episode_return"] == 0


@pytest.mark.learns
@pytest.mark.parametrize(
    "source", [["--teacher", f"{__name__}:careful", "--steps", "4k"], ["--dataset", "ledge/careful-v0"]]
)
@pytest.mark.usefixtures("minari_ledge")
def test_ppo_improves_on_a_clone_without_first_destroying_it(source, tmp_path, capsys):
    clone, tuned = tmp_path / "clone", tmp_path / "tuned"
    cloned = run_json(capsys, "imitate", LEDGE, "--out", clone, *source)
    assert cloned["teacher_return"] == pytest.approx(1.245, abs=0.01)
    assert cloned["clone_return"] == pytest.approx(cloned["teacher_return"], rel=0.03)
    assert cloned["held_out_loss"] < 0
    assert run_json(capsys, "eval", clone)["mean_return"] == pytest.approx(1.245, rel=0.03)
    assert "Held-out loss" in report(clone, out=tmp_path / "report.html")

    run_json(capsys, "train", LEDGE, "--init-from", clone, "--out", tuned, "--eval-every", "1", *STEPS)
    lines = RunFolder(tuned).metrics()
    for name in ("episode_return", "eval_return"):
        assert min(line[name] for line in lines) > 0.8 * cloned["clone_return"]
        assert lines[-1][name] > 1.1 * cloned["teacher_return"]
    assert [line["kl"] > 0 for line in lines[:11]] == [False] * 9 + [True] * 2  # A fifth of 48 updates.


def imitate(env, teacher, steps=1000, **settings):
    return paceline.imitate(env, paceline.Config(steps=steps, threads=1, **settings), teacher=teacher)


@pytest.mark.learns
def test_a_clone_is_labelled_in_the_states_that_it_reaches_itself():
    """The teacher sees the secret and so never errs. The clone does, and the teacher is asked there too."""
    asked = []

    class Marked(Lottery):
        def step(self, action):
            asked[-1].append(action)
            return super().step(action)

    def teacher(observation):
        asked.append([int(observation["secret"]["luck"][0] > 0)])
        return asked[-1][0]

    imitate(Marked, teacher, critic_keys="secret", eval_episodes=1)
    agreed = [pair[0] == pair[1] for pair in asked[:1000]]
    assert all(agreed[:100])
    assert 0.3 < np.mean(agreed[100:]) < 0.7


class Cue(gymnasium.Env):
    """A sign shows at the first step, and must be named at each of the next. One wrong choice is masked."""

    observation_space, action_space = LINE, Discrete(3)

    def __init__(self, length=6):
        self.length = length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.sign, self.left = int(self.np_random.integers(2)), self.length
        return np.float32([2 * self.sign - 1]), {"action_mask": [1, 1, 0]}

    def step(self, action):
        self.left -= 1
        return np.float32([0]), float(action == self.sign), not self.left, False, {"action_mask": [1, 1, 0]}


class Remembers:
    def __call__(self, observation, mask=None):
        if observation[0]:
            self.sign = int(observation[0] > 0)
        return self.sign


@pytest.mark.learns
@pytest.mark.parametrize(
    "settings",
    [{"recurrent": "gru", "recurrent_size": 8, "chunk_length": 4, "minibatch_size": 32}, {"frame_stack": 6}],
)
@pytest.mark.parametrize("source", ["teacher", "dataset"])
def test_a_clone_with_memory(source, settings):
    episodes = [
        paceline.Trajectory(observations=seen[:-1], actions=actions, rewards=rewards, masks=[[1, 1, 0]] * 6)
        for seen, actions, rewards in recorded(Cue(), Remembers(), 30)
    ]
    given = {"teacher": Remembers()} if source == "teacher" else {"dataset": episodes}
    steps = {"steps": 500} if source == "teacher" else {}
    result = paceline.imitate(Cue, paceline.Config(threads=1, **steps, **settings), **given)
    assert result.clone_return == result.teacher_return == 6
    assert result.held_out_loss < 0.1
    with pytest.raises(paceline.InputError, match="trained with action masks"):
        result.policy.episode().act([1])


@pytest.mark.learns
def test_several_agents_are_cloned_and_mappo_gives_them_a_new_critic(caplog):
    teachers = {
        "bot_0": lambda each: int(each["seen"][0] > 0),
        "bot_1": lambda each: int(each["seen"][0] < 0),
    }
    result = imitate(Lotteries, teachers, 300, agent_identity=True, drop_keys="secret")
    config = paceline.Config(algo="mappo", critic_keys="secret", steps=2048, critic_warmup=100)
    with paceline.Trainer(Lotteries, config, init_from=result.policy) as trainer:
        assert trainer.train()["explained_variance"] > 0.8
    for policy in (result.policy, trainer.policy()):
        assert [policy.act({"seen": [0.5]}, agent=agent) for agent in teachers] == [1, 0]


@pytest.mark.learns
def test_the_torch_backend_clones_and_leaves_a_shared_encoder_alone_in_the_warmup():
    import torch

    class Encoder(torch.nn.Linear):
        pass

    config = paceline.Config(steps=200, hidden=(), minibatch_size=256, learning_rate=0.01, eval_episodes=5)
    result = paceline.imitate(Sign, config, teacher=lambda each: int(each[0] > 0), encoder=Encoder(1, 4))
    assert result.clone_return >= 3.8
    with paceline.Trainer(
        Sign, paceline.Config(steps=256, critic_warmup=99), init_from=result.policy
    ) as trainer:
        trainer.train()
    before, after = result.policy.snapshot.weights, trainer.policy().snapshot.weights
    changed = {name.split(".")[0] for name in before if not np.array_equal(before[name], after[name])}
    assert changed == {"critic"}


GOOD = paceline.Trajectory(observations=[[0], [1], [2]], actions=[0, 1, 0], rewards=[0, 0, 0])


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"actions": [0, 1, 2]}, "step 2: action is 2, but must be a whole number from 0 to 1"),
        ({"masks": [[1, 1], [1, 0], [1, 1]]}, "step 1: action_mask forbids"),
        ({"observations": [[0], [1, 1], [2]]}, r"step 1: observation has the shape \(2,\)"),
        ({"observations": np.zeros((3, 4))}, r"step 0: observation has the shape \(3, 4\)"),
        ({"observations": [[0], [1], [np.nan]]}, "step 2: observation is nan"),
    ],
)
def test_bad_data_is_refused_with_its_place_and_no_run_is_lost(changes, words, tmp_path):
    paceline.Trainer(Probe, out=tmp_path).close()
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    with pytest.raises(paceline.InputError, match=f"Episode 1 of the dataset, {words}"):
        paceline.imitate(
            Probe, out=tmp_path, overwrite=True, dataset=[GOOD, dataclasses.replace(GOOD, **changes)]
        )
    assert {path: path.read_bytes() for path in tmp_path.rglob("*.*")} == before


@pytest.mark.parametrize(
    ("action", "words"), [(1, "action_mask forbids"), (7, "action is 7"), (None, "must be numbers")]
)
def test_a_teachers_bad_action_is_refused_with_its_place(action, words):
    env = partial(Probe, info=lambda _: {"action_mask": [1, 0]})
    with pytest.raises(
        paceline.EnvError, match=f"episode 0, step 2: The teacher returned {action}, but .*{words}"
    ):
        imitate(env, lambda observation: action if observation[0] == 2 else 0)


@pytest.mark.usefixtures("minari_ledge")
@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--dataset", "ledge/careful-v0"], "Episode 0 of the dataset, step 0: observation has the shape"),
        (["--dataset", "ledge/missing-v0"], "Minari cannot load the dataset 'ledge/missing-v0'"),
        (["--teacher", "nothing"], "A teacher"),
        ([], "--teacher"),
    ],
)
def test_bad_arguments(flags, words, tmp_path, capsys):
    assert main(["imitate", "CartPole-v1", "--out", str(tmp_path / "run"), *flags]) == 2
    assert words in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_a_setting_of_ppo_gets_a_warning(caplog):
    paceline.imitate(Probe, paceline.Config(gamma=0.5, hidden=()), dataset=[GOOD])
    assert caplog.messages == [
        "The setting gamma has no effect on imitation. Give it to the run that follows."
    ]


@pytest.mark.learns
def test_given_epochs_are_kept_on_a_small_dataset():
    dataset = [dataclasses.replace(GOOD, actions=[1, 1, 1])]
    one, two = (
        paceline.imitate(Probe, paceline.Config(epochs=epochs, hidden=()), dataset=dataset).training_loss
        for epochs in (1, 2)
    )
    assert 0.6 < two < one


@pytest.mark.learns
def test_many_actions_do_not_slow_cloning_down(tmp_path):
    env, dataset = (
        partial(Probe, action_space=Box(-1, 1, (12,))),
        [dataclasses.replace(GOOD, actions=np.eye(3, 12))],
    )
    paceline.imitate(env, paceline.Config(epochs=1), tmp_path, dataset=dataset)
    assert RunFolder(tmp_path).metrics()[0]["learning_rate"] == 1e-3


def test_a_resume_of_a_clone_trains_with_the_settings_of_init_from(tmp_path):
    cloning = paceline.Config(steps=100, learning_rate=0.02, epochs=3, minibatch_size=7, eval_episodes=1)
    paceline.imitate(Sign, cloning, tmp_path, teacher=lambda each: int(each[0] > 0))
    assert {"learning_rate": 0.02, "epochs": 3}.items() <= RunFolder(tmp_path).metrics()[0].items()
    with paceline.Trainer(Sign, init_from=tmp_path) as child:
        wanted = child.config
    with paceline.Trainer.resume(tmp_path, Sign, steps=101) as resumed:
        assert resumed.train()["kl"] == 0  # The critic warms up.
    for name in ("learning_rate", "epochs", "minibatch_size", "num_envs", "rollout_steps"):
        assert getattr(resumed.config, name) == getattr(wanted, name)


def test_ppo_from_a_clone_resumes_exactly(tmp_path):
    teacher = {"teacher": lambda each: int(each["seen"][0] > 0)}
    cloning = paceline.Config(steps=100, epochs=2, critic_keys="secret", eval_episodes=1)
    clone = paceline.imitate(Lottery, cloning, **teacher).policy
    config = paceline.Config(num_envs=2, rollout_steps=8, schedule="constant", critic_warmup=2, steps=64)
    with paceline.Trainer(Lottery, config, init_from=clone) as alone:
        alone.train()
    with paceline.Trainer(Lottery, config.replace(steps=16), tmp_path, init_from=clone) as stopped:
        stopped.train()
    with paceline.Trainer.resume(tmp_path, Lottery, steps=64) as resumed:
        resumed.train()
    np.testing.assert_equal(dict(resumed.policy().snapshot.weights), dict(alone.policy().snapshot.weights))


def test_a_dataset_with_nothing_to_train_on_is_refused():
    with pytest.raises(paceline.InputError, match="no trainable step for the policy 'default'"):
        paceline.imitate(Probe, dataset=[dataclasses.replace(GOOD, trainable=[False] * 3)])


UNIT, QUICK = Box(-1, 1, (1,)), paceline.Config(epochs=1, eval_episodes=1, threads=1)


def test_recorded_actions_far_beyond_the_bounds_are_refused_unless_they_are_samples():
    env = partial(Probe, action_space=UNIT)
    episodes = [dataclasses.replace(GOOD, actions=each) for each in ([[0], [1], [-1]], [[0], [9], [-2]])]
    with pytest.raises(paceline.InputError, match=r"Episode 1 of the dataset, step 1: action is 9 .* units"):
        paceline.imitate(env, QUICK, dataset=episodes)

    def weights(actions, **fields):
        dataset = [dataclasses.replace(GOOD, actions=actions, **fields)]
        return dict(paceline.imitate(env, QUICK, dataset=dataset).policy.snapshot.weights)

    clipped = weights([[0], [1], [-1]])
    np.testing.assert_equal(weights([[0], [1.1], [-1]]), clipped)
    np.testing.assert_equal(weights([[0], [9], [-2]], log_probs=[-1, -9, -2]), clipped)


@pytest.mark.parametrize(("frames", "low"), [(1, -1), (2, -1), (1, -np.inf)])
def test_observations_in_other_units_are_refused_unless_the_environment_gives_such_ones(frames, low):
    dataset = [dataclasses.replace(GOOD, observations=[[0], [50], [100]])]
    space, config = Box(low, 1, (1,)), QUICK.replace(frame_stack=frames)
    with pytest.raises(paceline.InputError, match=r"step 1: observation is 50 .* other units"):
        paceline.imitate(
            partial(Probe, observation_space=space, observe=lambda step: np.float32([step / 2])),
            config,
            dataset=dataset,
        )
    unruly = partial(Probe, observation_space=space, observe=lambda step: np.float32([50 * step]))
    assert paceline.imitate(unruly, config, dataset=dataset).transitions == 3


def test_one_code_beyond_a_grids_bounds_is_refused():
    boards = np.zeros((3, 4, 4), np.int8)
    env = partial(Probe, observation_space=Box(0, 3, (4, 4), np.int8), observe=lambda _: boards[0])
    boards[2, 3, 3] = 4
    with pytest.raises(paceline.InputError, match=r"step 2: observation.* 4"):
        paceline.imitate(env, QUICK, dataset=[dataclasses.replace(GOOD, observations=boards)])


def test_a_minari_dataset_with_another_scale_of_observations_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    flags = {"terminations": [False, True], "truncations": [False, False]}
    episode = EpisodeBuffer(
        observations=np.zeros((3, 1), np.float32), actions=[0, 1], rewards=[0, 0], **flags
    )
    spaces = {"observation_space": Box(0, 1, (1,)), "action_space": Discrete(2)}
    with pytest.warns(UserWarning):  # noqa: PT030 - of each detail that the dataset leaves out
        dataset = minari.create_dataset_from_buffers("probe/scaled-v0", [episode], **spaces)
    with pytest.raises(paceline.InputError, match=r"Box\(0.0, 1.0, .* Box\(0.0, 255.0"):
        paceline.imitate(partial(Probe, observation_space=Box(0, 255, (1,))), QUICK, dataset=dataset)


def test_a_long_episode_is_read_in_pieces_and_trained_on_in_batches(monkeypatch):
    """Sorted by their label, so that batches that were not shuffled would end on one action."""
    monkeypatch.setattr("paceline.training.datasets._PIECE_BYTES", 5000)
    monkeypatch.setattr("paceline.imitation.demonstrations._BATCH_BYTES", 0)
    sides = np.repeat([0, 1], 500)
    episode = paceline.Trajectory(observations=2 * sides[:, None] - 1, actions=sides, rewards=sides)
    config = paceline.Config(epochs=2, minibatch_size=8, frame_stack=2, threads=1)
    result = paceline.imitate(partial(Sign, length=1), config, dataset=[episode])
    assert (result.transitions, result.teacher_return, result.clone_return) == (1000, 500, 1)
    wrong = np.where(np.arange(1000) == 777, 2, sides)
    with pytest.raises(paceline.InputError, match="step 777: action is 2"):
        paceline.imitate(Sign, QUICK, dataset=[dataclasses.replace(episode, actions=wrong)])
    with pytest.raises(paceline.InputError, match="action has the shape"):
        paceline.imitate(Sign, QUICK, dataset=[dataclasses.replace(episode, actions=[*sides, 0])])


def test_a_dataset_is_held_once_and_in_its_own_type(monkeypatch):
    monkeypatch.setattr("paceline.training.datasets._PIECE_BYTES", 2**18)
    monkeypatch.setattr("paceline.imitation.demonstrations._BATCH_BYTES", 2**20)
    seen = np.random.default_rng(0).integers(0, 9, (20_000, 200), np.uint8)
    env = partial(Probe, observation_space=Box(0, 9, (200,), np.uint8), observe=lambda _: seen[0])
    config = QUICK.replace(hidden=())

    def clone(steps):
        zeros = np.zeros(steps, np.int8)
        episode = paceline.Trajectory(observations=seen[:steps], actions=zeros, rewards=zeros)
        paceline.imitate(env, config, dataset=[episode])

    clone(10)  # This loads the kernels.
    tracemalloc.start()
    try:
        clone(len(seen))
        assert tracemalloc.get_traced_memory()[1] < 2 * seen.nbytes
    finally:
        tracemalloc.stop()


def test_demonstrations_that_cannot_fit_are_refused(monkeypatch):
    with pytest.raises(paceline.InputError, match=r"labels for .* TB of memory.*Lower steps"):
        imitate(Probe, pytest.fail, steps=10**13)
    monkeypatch.setattr("paceline.imitation.demonstrations._INDEX_BYTES", 10**12)
    with pytest.raises(paceline.InputError, match=r"3 demonstrations would take .* TB"):
        paceline.imitate(Probe, dataset=[GOOD])


class Counts:
    """It knows the step only by counting, and notes where that differs from what it sees."""

    miscounted = ()

    def reset(self):
        self.step = -1

    def __call__(self, observation):
        self.step += 1
        if self.step != observation[0]:
            Counts.miscounted += (self.step,)
        return 0


def test_a_teacher_with_a_state_labels_each_episode_of_each_environment_from_its_start(monkeypatch):
    monkeypatch.setattr(Counts, "miscounted", ())
    result = imitate([Probe, partial(Probe, length=9)], Counts(), 200, epochs=1, horizon=7, final_eval=False)
    assert result.transitions >= 190
    assert Counts.miscounted == ()


def either(observation):
    return 0


def test_a_clone_records_its_environment_and_the_suggested_command_runs(tmp_path, capsys):
    out, flags = tmp_path / "a clone's run", ["--steps", "100", "--epochs", "1", "--eval-episodes", "1"]
    flags += ["--env-arg", "length=7", "--horizon", "5", "--cost-limit", "2"]
    flags += ["--wrapper", "gymnasium.wrappers:RecordEpisodeStatistics"]
    assert (
        main(["imitate", "tests.probes:Sign", "--teacher", f"{__name__}:either", "--out", str(out), *flags])
        == 0
    )
    saved = read_checkpoint(out)
    assert saved.info.env == "tests.probes:Sign"
    assert (saved.config.env_args, saved.config.horizon, saved.config.cost_limit) == ({"length": 7}, 5, 2)
    assert saved.config.wrapper == ("gymnasium.wrappers:RecordEpisodeStatistics",)

    env, flags = f"{Lotteries.__module__}:Lotteries", [*flags[:6], "--overwrite", "--drop-keys", "secret"]
    flags += ["--policy-map", "bot_0=the first", "--policy-map", "bot_1=second"]
    assert main(["imitate", env, "--teacher", f"{__name__}:either", "--out", str(out), *flags]) == 0
    command = shlex.split(capsys.readouterr().out.rpartition("To improve it: paceline")[2])
    assert main([*command, "--steps", "64", "--out", str(tmp_path / "child")]) == 0
    assert read_checkpoint(tmp_path / "child").learning.keys() == {"the first", "second"}


@pytest.mark.usefixtures("minari_ledge")
def test_a_minari_dataset_with_another_range_of_actions_is_refused():
    class Wider(Ledge):
        action_space = Box(-5, 5, (2,))

    with pytest.raises(paceline.InputError, match=r"action space is Box\(-1.0, .* is Box\(-5.0"):
        paceline.imitate(Wider, paceline.Config(compile_env=False), dataset="ledge/careful-v0")


def test_a_teacher_for_no_agent_is_refused():
    teachers = dict.fromkeys(["bot", "bot_2"], lambda _: 0)
    with pytest.raises(paceline.InputError, match="entry 'bot_2', which is no agent"):
        imitate(Lotteries, teachers)
