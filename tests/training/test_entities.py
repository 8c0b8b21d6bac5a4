"""Lists of entities and dropped keys, through the public parts that observations pass."""

import json
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import paceline
from paceline.cli import main
from tests.entities import ENTITY, Foes, FoesSource, FoesTeam, foes_at, seen_at, space_of
from tests.games import Watcher, bits, tiny, trained
from tests.probes import TWO, Probe, collect

READ = {"drop_keys": "name", "max_entities": 3}
FLAGS = ["--drop-keys", "name", "--max-entities", "3"]
FOES = "tests.entities:Foes"


def vector(mode, stack=False):
    return lambda: SyncVectorEnv([partial(Foes, stack)] * 2, autoreset_mode=mode)


def only_foes():
    return Probe(5, observation_space=spaces.Sequence(ENTITY), observe=foes_at)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    trained(FOES, tiny(2, schedule="constant", **READ), folder)
    return folder


@pytest.mark.parametrize(
    ("env", "algo"),
    [
        (Foes, "ppo"),
        (partial(Foes, stack=True), "ppo"),
        (vector(AutoresetMode.NEXT_STEP), "ppo"),
        (vector(AutoresetMode.SAME_STEP, stack=True), "ppo"),
        (FoesSource, "ppo"),
        (FoesTeam, "ippo"),
        (FoesTeam, "mappo"),
    ],
)
def test_training_records_each_list_as_it_was_given(env, algo, caplog):
    watcher = Watcher()
    trainer = trained(env, tiny(algo=algo, num_envs=2, **READ), callbacks=[watcher])
    assert {segment.ending for segment in watcher.segments} >= {"truncated"}
    for segment in watcher.segments:
        for seen in (segment.observations, segment.next_observations):
            assert seen.keys() == {"foes", "own"}
            assert [each.tolist() for each in seen["foes"]] == [
                foes_at(int(step)).tolist() for step in seen["own"][:, 0]
            ]
    assert paceline.evaluate(trainer.policy(), env, 2).mean_length == 5
    assert not caplog.records


def test_a_lone_sequence_trains_and_reaches_a_script_as_a_tuple():
    policy, given = trained(only_foes, tiny()).policy(), []
    lists = [foes_at(step) for step in range(4)]
    assert policy.act_batch(lists).tolist() == [policy.act(each) for each in lists]
    assert paceline.evaluate(policy, lambda: SyncVectorEnv([only_foes] * 2), 2).mean_length == 5
    paceline.evaluate(lambda seen: given.append(seen) or 0, only_foes, 1)
    assert [len(each) for each in given] == [0, 1, 2, 3, 0]
    assert all(spaces.Sequence(ENTITY).contains(each) for each in given)


def test_a_saved_policy_takes_whole_observations(run, capsys):
    policy, seen = paceline.load(run), [seen_at(step) for step in range(4)]
    actions = [policy.act(each) for each in seen]
    assert policy.act_batch(seen).tolist() == actions
    assert policy.act_batch({key: [each[key] for each in seen] for key in seen[0]}).tolist() == actions
    assert policy.value(seen[1]) != policy.value(seen[1] | {"foes": []})
    assert main(["eval", str(run), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["returns"] == paceline.evaluate(policy, Foes).returns
    with pytest.raises(paceline.InputError, match="has 4 entities, but max_entities is 3"):
        policy.act(seen[0] | {"foes": np.zeros((4, 2))})


def test_workers_and_a_resume_learn_the_same(run, tmp_path):
    trained(FOES, tiny(1, schedule="constant", workers=1, worker_kind="process", **READ), tmp_path)
    with paceline.Trainer.resume(tmp_path, steps=tiny(2).steps, workers=0) as trainer:
        trainer.train()
    assert bits(trainer.policy()) == bits(paceline.load(run))


def test_a_sampler_feeds_a_learner_and_a_buffer():
    with paceline.Learner(space_of(), TWO, tiny(**READ), update_steps=10) as learner:
        policy = learner.policy()
        with paceline.Sampler(Foes, policy) as sampler:
            (segment,) = sampler.collect(episodes=1)
        lists = [seen_at(step) for step in range(5)]
        trajectory = paceline.Trajectory(
            observations=lists,
            actions=segment.actions,
            rewards=segment.rewards,
            log_probs=segment.log_probs,
            ending="terminated",
        )
        assert [learner.receive(each) for each in (segment, trajectory)] == [False, True]
        learner.apply(learner.update())
        assert bits(learner.policy()) != bits(policy)
    buffer = paceline.Buffer(policy.observation_space, TWO)
    buffer.insert(segment)
    buffer.insert(trajectory)
    batch = buffer.drain(value=lambda seen: [len(each) for each in seen["foes"]])
    assert batch.values.tolist() == [0, 1, 2, 3, 0] * 2


def test_a_sequence_may_bound_itself():
    space = spaces.Sequence(ENTITY)
    space.max_entities = 40
    env = Probe(observation_space=space, observe=lambda step: np.ones((40, 2)))
    with paceline.Sampler(env, "random") as sampler:
        (segment,) = sampler.collect(episodes=1)
    assert segment.final_observation.shape == (40, 2)


def test_a_list_that_grows_too_long_stops_training():
    with pytest.raises(paceline.EnvError, match=r"step 3.*'foes'\] has 3 entities.*--max-entities"):
        trained(Foes, tiny(drop_keys="name", max_entities=2))


def test_what_cannot_take_a_sequence_says_so():
    with pytest.raises(paceline.InputError, match=r"frame_stack cannot stack observation\['foes'\]"):
        paceline.Trainer(Foes, tiny(frame_stack=2, **READ))
    with pytest.raises(paceline.InputError, match="frame_stack cannot stack"):
        paceline.Learner(space_of(), TWO, tiny(frame_stack=2, **READ))
    with pytest.raises(paceline.InputError, match="observation_filter is not for a Sequence"):
        collect(only_foes, steps=1, observation_filter=abs)


def too_far():
    return Probe(observation_space=spaces.Sequence(spaces.Box(1, 9, (2,))), observe=lambda n: [[1, 12]] * n)


def test_check_describes_a_sequence_and_looks_only_at_present_entities(capsys):
    assert main(["check", FOES, *FLAGS]) == 0
    output = capsys.readouterr().out
    assert "foes: Sequence(up to 3 of Box(0, 99, (2,), float32)), own" in output
    assert "No problems found" in output
    main(["check", f"{__file__}:too_far"])
    assert "is 12 at index 1, outside its space's 1 to 9" in capsys.readouterr().out


def test_minigrid_trains_with_the_flag_that_its_error_suggests(tmp_path, capsys):
    command = ["train", "MiniGrid-DoorKey-5x5-v0", "--out", str(tmp_path), "--steps", "32", "--workers", "0"]
    command += ["--num-envs", "2", "--rollout-steps", "16"]
    assert main(command) == 2
    assert "add --drop-keys mission " in capsys.readouterr().err
    assert main([*command, "--drop-keys", "misson"]) == 2
    assert "Did you mean 'mission'?" in capsys.readouterr().err
    assert main([*command, "--drop-keys", "mission"]) == 0
    env = gymnasium.make("MiniGrid-DoorKey-5x5-v0")
    assert env.action_space.contains(paceline.load(tmp_path).act(env.reset(seed=0)[0]))


def nested():
    space = spaces.Dict(body=spaces.Dict(log=spaces.Text(3), speed=spaces.Box(0, 9)), side=TWO)
    return Probe(observation_space=space, observe=lambda n: {"body": {"log": "a", "speed": [n]}, "side": 0})


def test_a_nested_key_is_dropped_before_frames_are_stacked():
    policy = trained(nested, tiny(drop_keys=["body.log", "side"], frame_stack=2)).policy()
    assert policy.observation_space == spaces.Dict(body=spaces.Dict(speed=spaces.Box(0, 9, (2, 1))))
    assert policy.episode().act(nested().reset()[0]) in (0, 1)
    assert paceline.evaluate(policy, nested, 1).mean_return == 3


@pytest.mark.parametrize(
    ("env", "keys", "message"),
    [
        (nested, [], "add --drop-keys body.log "),
        (nested, ["body.log", "body.sped"], "'body.sped', which is no key.*Did you mean 'body.speed'"),
        (nested, ["body", "side"], "holds no numbers. drop_keys leaves out 'body', 'side'"),
        (FoesTeam, ["name", "fos"], "Did you mean 'foes'"),
        (Probe, ["side"], "Only a Dict has keys"),
    ],
)
def test_a_wrong_key_is_refused(env, keys, message):
    with pytest.raises(paceline.InputError, match=message):
        paceline.Trainer(env, tiny(drop_keys=keys))


class Counter(paceline.CompiledEnv):
    observation_space = spaces.Dict(count=spaces.Box(0, 9), noise=spaces.Box(0, 9))
    action_space, time_limit, state_dtype = TWO, 3, (("count", "i4"),)

    @staticmethod
    def start(state, params, rng):
        state["count"] = 0

    @staticmethod
    def advance(state, params, action, rng):
        state["count"] += 1
        return 1.0, False

    @staticmethod
    def observe(state, params, out):
        out["count"][0], out["noise"][0] = state["count"], 7


def test_a_compiled_environment_drops_keys_and_stays_compiled(caplog):
    watcher = Watcher()
    trained(Counter, tiny(1, drop_keys="noise"), callbacks=[watcher])
    assert {key: each.tolist() for key, each in watcher.segments[0].observations.items()} == {
        "count": [[0], [1], [2]]
    }
    assert caplog.messages == []


def test_a_parent_or_a_frozen_policy_with_another_limit_names_the_setting(run):
    with pytest.raises(paceline.InputError, match="needs max_entities 3, not 2"):
        trained(Foes, tiny(drop_keys="name", max_entities=2), init_from=run)
    with pytest.raises(paceline.InputError, match="needs max_entities 3, not 32"):
        trained(FoesTeam, tiny(drop_keys="name", sharing="none", frozen={"bot_0": str(run)}))


def test_a_child_may_have_room_for_longer_lists(run):
    with paceline.Trainer(Foes, tiny(drop_keys="name", max_entities=9), init_from=run) as trainer:
        child, parent = trainer.policy(), paceline.load(run)
        trainer.train()
    for step in range(4):
        assert child.value(seen_at(step)) == pytest.approx(parent.value(seen_at(step)), abs=1e-5)
    assert child.act(seen_at(1) | {"foes": np.ones((9, 2))}) in (0, 1)
