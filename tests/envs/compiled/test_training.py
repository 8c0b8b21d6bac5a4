"""Compiled environments give the episodes of their Python form, however they are run."""

import functools
import itertools
import json

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from PIL import Image

import paceline
from paceline.cli import main
from paceline.runs.folder import RunFolder
from tests.envs.compiled import samples
from tests.envs.compiled.samples import Camera, Corridor, Echo, Shop, Stones, Team, transitions
from tests.games import Watcher, bits, tiny, trained


class Curriculum(paceline.Callback):
    """Sets the reset options after each update."""

    def __init__(self, *options):
        self.options = options

    def on_update(self, trainer, metrics):
        trainer.set_reset_options(self.options[metrics["env_steps"] // 28 % len(self.options)])


def learned(trainer):
    return bits(*(trainer.policy(name) for name in trainer._state.policies))


FEES = Curriculum({"fee": 1}, {"fee": 0.5, "prices": np.array([3.0, 7.0])}, None)
CASES = {
    "one agent": (Corridor, {"env_args": {"length": 4}}, {}),
    "every function": (Shop, {"algo": "mappo", "log_info": ("stock",)}, {}),
    "a joint state of one": (Corridor, {"algo": "mappo"}, {}),
    "reset options": (Shop, {}, {"callbacks": [FEES]}),
    "copies that differ": ([Shop, functools.partial(Shop, prices=np.array([9.0, 8.0]))], {}, {}),
    "horizon": (Shop, {"horizon": 4}, {}),
    "frames": (Shop, {"frame_stack": 3, "algo": "mappo"}, {}),
    "a critic's key": (Shop, {"critic_keys": ["price"]}, {}),
    "a critic's key and frames": (Camera, {"critic_keys": ["place"], "frame_stack": 2}, {}),
    "an image for the critic": (Camera, {"critic_keys": ["image"]}, {}),
    "a dropped key": (Shop, {"drop_keys": ["shelf"], "frame_stack": 2}, {}),
    "a dropped key and a joint state": (Camera, {"drop_keys": ["image"], "algo": "mappo"}, {}),
    "recurrent": (Shop, {"recurrent": "gru", "recurrent_size": 4}, {}),
    "images": (Camera, {}, {}),
    "team": (Team, {"team_reward": True, "agent_identity": True, "log_info": ("lead",)}, {}),
    "team with a joint state": (Team, {"algo": "mappo", "horizon": 4}, {}),
    "team of several policies": (Team, {"sharing": "none"}, {}),
    "team with a script": (
        Team,
        {"policy_map": {"scout": "script", "porter_0": "porter", "porter_1": "porter"}},
        {"policies": {"script": lambda _: 1, "porter": None}},
    ),
    "team with frames": (Team, {"frame_stack": 2}, {}),
    "turns": (Stones, {"log_info": ("left",)}, {}),
    "turns with a horizon": (Stones, {"horizon": 3, "sharing": "none"}, {}),
    "turns with a joint state": (Stones, {"algo": "mappo", "team_reward": True}, {}),
    "turns with frames": (Stones, {"frame_stack": 2}, {}),
    "turns with memory": (Stones, {"recurrent": "lstm", "recurrent_size": 4}, {}),
    "self-play": (Stones, {"self_play": True, "pool_every": 1}, {}),
}


@pytest.mark.parametrize("case", CASES)
def test_training_is_the_same_compiled_and_uncompiled(case, caplog):
    env, settings, arguments = CASES[case]
    results = []
    for compile_env in (True, False):
        watcher = Watcher()
        callbacks = [watcher, *arguments.get("callbacks", ())]
        config = tiny(4, compile_env=compile_env, **settings)
        trainer = trained(env, config, **arguments | {"callbacks": callbacks})
        infos = [{key: value for key, value in line.items() if "info" in key} for line in watcher.lines]
        assert all(infos) == ("log_info" in settings)
        results.append((transitions(watcher.segments), watcher.episodes, infos, learned(trainer)))
    for compiled, uncompiled in zip(*results, strict=True):
        assert compiled == uncompiled
    assert "uncompiled" not in caplog.text


@pytest.mark.parametrize("case", CASES)
def test_a_resume_changes_no_bit(case, tmp_path, caplog):
    env, settings, arguments = CASES[case]
    settings = settings | {"schedule": "constant"}
    whole = trained(env, tiny(4, **settings), **arguments)
    trained(env, tiny(2, workers=3, worker_kind="thread", **settings), tmp_path, **arguments)
    with paceline.Trainer.resume(tmp_path, env, steps=4 * 28, workers=2, **arguments) as resumed:
        resumed.train()
    assert learned(resumed) == learned(whole)
    assert "fresh episodes" not in caplog.text


@pytest.mark.parametrize("kind", [Shop, Team, Stones])
def test_a_sampler_gives_the_same_episodes_fused_batched_and_in_python(kind, caplog):
    class InPython(kind):
        def step(self, action):
            return super().step(action)

    def sample(env, policy, **arguments):
        with paceline.Sampler(env, policy, num_envs=3, seed=5, **arguments) as sampler:
            return [*sampler.collect(steps=11), *sampler.collect(episodes=2)]

    def script(observation, mask):
        return np.flatnonzero(mask)[-1]

    policy = trained(kind, tiny(1, sharing="all")).policy()
    batched, in_python = sample(kind, policy, record_infos=True), sample(InPython, policy, record_infos=True)
    assert transitions(sample(kind, policy)) == transitions(batched) == transitions(in_python)
    name = kind.info_names[0]
    assert [[info[name] for info in each.infos] for each in batched] == [
        [info[name] for info in each.infos] for each in in_python
    ]
    assert transitions(sample(kind, script)) == transitions(sample(InPython, script))
    assert paceline.evaluate(policy, kind, 7) == paceline.evaluate(policy, InPython, 7)
    assert "InPython runs uncompiled, because it has a method step of its own" in caplog.text


@pytest.mark.parametrize(
    "space",
    [
        Discrete(3, start=-1),
        MultiDiscrete([2, 3], start=[5, -1]),
        MultiBinary(3),
        Box(np.float32([[-1, 0], [2, -3]]), np.float32([[0, 1], [2.5, 3]])),
        Box(-2, 2, (2,), np.int32),
        Tuple([Discrete(3), Box(-1, 1, (2,))]),
        Dict({"gear": Discrete(2, start=1), "pedals": MultiBinary(2)}),
    ],
    ids=str,
)
def test_advance_gets_the_action_that_a_python_environment_would(space):
    recorded = []
    for compile_env in (True, False):
        watcher = Watcher()
        trained(lambda: Echo(space), tiny(1, compile_env=compile_env), callbacks=[watcher])
        recorded.append(transitions(watcher.segments))
    assert recorded[0] == recorded[1]
    assert len({str(each["next_observations"]) for each in recorded[0].values()}) > 2


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        *((kind, {"frame_stack": frames}) for kind in (Shop, Team, Stones) for frames in (1, 3)),
        (Shop, {"critic_keys": ["price"]}),
        (Shop, {"drop_keys": ["shelf"]}),
        (lambda: gymnasium.wrappers.RecordEpisodeStatistics(Shop()), {}),
    ],
)
def test_a_compiled_policy_plays_without_python_between_steps(kind, settings):
    policy = trained(kind, tiny(1, sharing="all", **settings)).policy()
    with paceline.Sampler(kind, policy, num_envs=4, record_infos=True) as sampler:
        assert sampler.collect(steps=500).env_steps == 2000
        assert sampler._collector.rounds < 25


def test_reset_options_reach_the_next_episodes_only():
    watcher = Watcher()
    trained(Shop, tiny(4), callbacks=[watcher, Curriculum({"prices": [0.0], "fee": 0.5})])
    rewards = {}
    for segment in watcher.segments:
        rewards.setdefault((segment.env, segment.episode), set()).update(segment.rewards.tolist())
    prices = {(each.env, each.episode): each.observations["price"].max() for each in watcher.segments}
    assert {bool(price) for price in prices.values()} == {True, False}
    assert all(rewards[episode] == {-0.5} for episode, price in prices.items() if not price)


@pytest.mark.parametrize("compile_env", [True, False])
@pytest.mark.parametrize(
    ("options", "words"), [({"fees": 1}, "'fees' is not a parameter.*fee"), ({"fee": [1]}, "axes")]
)
def test_a_wrong_reset_option_is_named(options, words, compile_env):
    with pytest.raises(paceline.PacelineError, match=words):
        trained(Shop, tiny(4, compile_env=compile_env), callbacks=[Curriculum(options)])


def test_a_wrapper_is_obeyed_with_one_warning(caplog):
    watcher = Watcher()
    trained(lambda: gymnasium.wrappers.TransformReward(Corridor(), abs), tiny(1), callbacks=[watcher])
    assert {reward for segment in watcher.segments for reward in segment.rewards} == {1}
    assert caplog.text.count("Corridor runs uncompiled, because it has the wrapper TransformReward") == 1


def test_a_time_limit_wrapper_needs_no_python(caplog):
    result = paceline.evaluate(lambda _: 0, lambda: gymnasium.wrappers.TimeLimit(Corridor(), 7), 2)
    assert list(result.returns) == [-7, -7]
    assert "uncompiled" not in caplog.text


@pytest.mark.learns
def test_a_file_trains_evaluates_and_is_checked_from_the_command_line(tmp_path, capsys):
    env, run = [f"{samples.__file__}:Corridor", "--env-arg", "length=6"], str(tmp_path / "run")
    assert main(["train", *env, "--steps", "8000", "--threads", "1", "--out", run]) == 0
    capsys.readouterr()
    assert main(["eval", run, "--json"]) == 0
    assert -6 <= json.loads(capsys.readouterr().out)["mean_return"] <= -4


@pytest.mark.parametrize("name", ["Shop", "Team", "Stones"])
def test_check_passes_each_form(name):
    assert main(["check", f"{samples.__file__}:{name}"]) == 0


class Uncompilable(Corridor):
    @staticmethod
    def start(state, params, rng):
        state["position"] = json.loads("1")


def test_check_can_run_what_does_not_compile(capfd):
    assert main(["check", f"{__file__}:Uncompilable"]) == 1
    assert "turn the setting compile_env off" in capfd.readouterr().out
    assert main(["check", f"{__file__}:Uncompilable", "--no-compile-env"]) == 0


@pytest.mark.parametrize("name", ["Shop", "Team", "Stones"])
def test_checks_speed_spreads_the_cost_of_a_call_over_many_copies(name, monkeypatch, capfd):
    for module in ("rollout.collector", "diagnostics.probes"):  # Each call takes a second.
        monkeypatch.setattr(f"paceline.{module}.perf_counter", itertools.count().__next__)
    assert main(["check", f"{samples.__file__}:{name}", "--json"]) == 0
    assert 256 <= json.loads(capfd.readouterr().out)["steps_per_s"] <= 1024


@pytest.mark.parametrize("workers", [0, 2])
def test_a_checkpoint_names_the_policies_that_a_function_chose(workers, tmp_path):
    def policy_map(agent, episode):
        return "leader" if agent == "scout" else "porter"

    config, policies = tiny(1, workers=workers, worker_kind="thread"), {"leader": None, "porter": None}
    trained(Team, config, tmp_path, policies=policies, policy_map=policy_map)
    assert RunFolder(tmp_path).read()["seats"] == {
        "scout": "leader",
        "porter_0": "porter",
        "porter_1": "porter",
    }


class Drawn(Corridor):
    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012
    time_limit = 5

    def render(self):
        return np.full((4, 4, 3), 100 + 10 * self.current_state["position"], np.uint8)


def test_a_video_shows_the_episode(tmp_path):
    trained(f"{__file__}:Drawn", tiny(1), tmp_path / "run")
    assert main(["eval", str(tmp_path / "run"), "--video", str(tmp_path / "play.gif")]) == 0
    with Image.open(tmp_path / "play.gif") as video:
        assert video.n_frames == 6


@pytest.mark.parametrize("env", ["paceline/Pendulum-v1", "paceline/Spread-v0", "paceline/ConnectFour-v0"])
def test_threads_and_workers_change_no_bit(env):
    def train(**settings):
        config = tiny(2, num_envs=32, rollout_steps=160, minibatch_size=2048, hidden=(16,), **settings)
        return bits(trained(env, config).policy())

    expected = train(threads=1)
    for threads in (2, 3, 8):
        assert train(threads=threads, workers=None) == expected
    if "ConnectFour" in env:
        assert train(threads=2, workers=2, worker_kind="process") == expected


def test_a_saved_state_of_other_fields_is_not_loaded(tmp_path, caplog):
    class Wider(Corridor):
        state_dtype = (("spare", "i4"), ("position", "i4"))

    trained(Corridor, tiny(1), tmp_path)
    with paceline.Trainer.resume(tmp_path, Wider, steps=2 * 28) as resumed:
        resumed.train()
    assert "start fresh episodes" in caplog.text


@pytest.mark.parametrize("compile_env", [True, False])
def test_a_resume_may_turn_compiling_on_or_off(compile_env, tmp_path):
    trained(Shop, tiny(2, compile_env=not compile_env), tmp_path)
    with paceline.Trainer.resume(tmp_path, Shop, steps=4 * 28, compile_env=compile_env) as resumed:
        assert resumed.train()["env_steps"] == 4 * 28
