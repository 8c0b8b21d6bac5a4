"""The replay buffer: what it holds and draws, and its pieces in a run folder."""

import shutil
from collections import Counter
from functools import partial

import numpy as np
import pytest

import paceline
from paceline.algorithms.replay import Replay
from paceline.policy import Architecture
from paceline.rollout.experience import Experience
from paceline.rollout.views import copy_of
from tests.games import Crowd, TurnCrowd, Watcher, bits, trained
from tests.off_policy.tasks import quick
from tests.probes import Probe

COUNTER = partial(Probe, 10, reward=lambda step, action: float(step))


def batches(env, count, steps, **options):
    with paceline.Sampler(env, "random", **options) as sampler:
        return [
            Experience.concatenate(list(map(copy_of, sampler.collect(steps)))).joined() for _ in range(count)
        ]


def filled(parts, size, pinned=0):
    network = Architecture(parts[0].layout, value_bins=3)
    replay = Replay.empty(network, size, pinned)
    for part in parts:
        replay = replay.added(part, network, bootstrap_truncated=True)
    return replay


def seen(replay, slots):
    return replay.columns["observations"][slots, 0].astype(int)


@pytest.mark.parametrize("size", [13, 50, 1000])
@pytest.mark.parametrize("steps", [1, 3, 7])
def test_returns_follow_an_episode_across_cuts_and_around_the_ring(size, steps):
    replay = filled(batches(COUNTER, 70 // steps, steps, num_envs=1), size)
    drawn = replay.returns(replay.draw(2000, 0, 0.5), 4, 0.5)
    firsts, nexts = seen(replay, drawn.rows), seen(replay, drawn.next_rows)
    is_last = drawn.discounts == 0
    lengths = np.where(is_last, 10, nexts) - firsts
    assert set(firsts) == set(range(10)) or size == 13
    assert (lengths == np.minimum(4, 10 - firsts)).mean() > (0.99 if steps != 3 else 0.5)
    for first, length, reward in set(zip(firsts, lengths, drawn.rewards, strict=True)):
        assert reward == sum(0.5**step * (first + step + 1) for step in range(length))
    assert (drawn.discounts[~is_last] == 0.5 ** lengths[~is_last]).all()


@pytest.mark.parametrize("env", [Crowd, TurnCrowd])
def test_the_transitions_of_agents_that_come_and_go_are_those_that_were_recorded(env):
    watcher, config = Watcher(), quick("dqn", rollout_steps=3, sharing="all", learning_starts=10**6)
    replay = trained(env, config, callbacks=[watcher])._state.policies["shared"].replay
    recorded = set()
    for segment in watcher.segments:
        following = [*segment.observations[1:].tolist(), segment.final_observation.tolist()]
        if segment.ending == "terminated":
            following[-1] = None
        for observation, reward, after in zip(
            segment.observations.tolist(), segment.rewards, following, strict=True
        ):
            recorded.add((tuple(observation), np.float32(reward), after and tuple(after)))
    drawn, table = replay.returns(replay.draw(50_000, 0, 0.5), 1, 1), replay.columns["observations"]
    columns = table[drawn.rows].tolist(), drawn.rewards, table[drawn.next_rows].tolist(), drawn.discounts
    found = {(tuple(a), r, tuple(b) if goes_on else None) for a, r, b, goes_on in zip(*columns, strict=True)}
    assert found == recorded


def test_draws_are_even_and_half_of_them_are_the_datasets():
    dataset, *later = batches(COUNTER, 30, 10, num_envs=1)
    replay = filled([dataset, *later], 55, pinned=11)
    counts = Counter(replay.draw(100_000, 1, 0.5).tolist())
    assert len(replay) == 66
    assert [counts[slot] for slot in range(10)] == pytest.approx([5000] * 10, rel=0.06)
    assert [count for slot, count in counts.items() if slot > 10] == pytest.approx([1000] * 50, rel=0.15)


def test_later_rows_come_evenly_from_the_rest_of_the_episode():
    replay = filled(batches(COUNTER, 20, 3, num_envs=1), 100)
    rows = replay.draw(20_000, 0, 0.5)
    later = seen(replay, replay.later_rows(rows, 0))
    assert (later > seen(replay, rows)).all()
    assert np.bincount(later[seen(replay, rows) == 6])[7:] == pytest.approx([500] * 4, rel=0.2)


def test_a_batch_that_is_larger_than_the_buffer_is_refused():
    with pytest.raises(paceline.InputError, match="replay_size is 10"):
        paceline.Trainer(COUNTER, quick("dqn", replay_size=10))
    with pytest.raises(paceline.InputError, match="replay_size is 128"):
        trained(Crowd, quick("dqn", replay_size=128, sharing="all"))


def test_a_buffer_that_would_not_fit_in_memory_is_refused_before_training():
    with pytest.raises(paceline.InputError, match="replay_size"):
        paceline.Trainer(COUNTER, quick("dqn", steps=10**13, replay_size=10**13))


def pieces(folder):
    return {path.name: path.stat().st_mtime_ns for path in (folder / "replay").iterdir()}


def resumed(folder, steps):
    with paceline.Trainer.resume(folder, steps=steps) as trainer:
        trainer.train()
    return trainer


def cartpole(folder=None, overwrite=False, **settings):
    config = quick("dqn", schedule="constant", checkpoint_every=128, **settings)
    return trained("CartPole-v1", config, folder, overwrite=overwrite)


def test_a_checkpoint_writes_only_new_rows_and_drops_those_that_have_left(tmp_path):
    cartpole(tmp_path, steps=384, replay_size=400)
    before = pieces(tmp_path)
    trainer = resumed(tmp_path, 640)
    after = pieces(tmp_path)
    assert (len(before), len(after)) == (3, 3)
    assert len(before.items() & after.items()) == 1
    assert bits(trainer.policy()) == bits(cartpole(steps=640, replay_size=400).policy())


@pytest.mark.parametrize("loss", ["all", "oldest", "middle", "newest"])
def test_a_run_without_its_rows_loads_exports_and_resumes(tmp_path, caplog, loss):
    cartpole(tmp_path, steps=384)
    if loss == "all":
        shutil.rmtree(tmp_path / "replay")
        intact = set()
    else:
        file = sorted((tmp_path / "replay").iterdir())[["oldest", "middle", "newest"].index(loss)]
        file.write_bytes(file.read_bytes()[:-1])
        intact = pieces(tmp_path).keys() - {file.name}
    paceline.export(paceline.load(tmp_path), tmp_path / "policy.h")
    assert not caplog.messages
    trainer = resumed(tmp_path, 512)
    metrics = trainer.metrics
    assert "of the replay buffer's" in caplog.text
    assert metrics["replay_rows"] // 128 == {"all": 1, "oldest": 3}.get(loss, 4)
    assert metrics["gradient_steps"] == 512 - 64 * (2 if loss == "all" else 1)
    assert intact <= pieces(tmp_path).keys()
    replay = trainer._state.policies["default"].replay
    drawn = replay.returns(replay.draw(10_000, 0, 0.5), 3, 1)
    assert replay.columns["observations"][[drawn.rows, drawn.next_rows]].all()


def test_a_resume_from_an_earlier_checkpoint_drops_the_later_rows(tmp_path):
    whole = cartpole(tmp_path, steps=384).policy()
    max((tmp_path / "checkpoints").iterdir()).unlink()
    with paceline.Trainer.resume(tmp_path) as trainer:
        assert len(pieces(tmp_path)) == 2
        trainer.train()
    assert bits(trainer.policy()) == bits(whole)


def test_overwriting_a_run_removes_its_rows_and_no_file_of_the_users(tmp_path):
    cartpole(tmp_path, steps=384)
    notes = tmp_path / "replay" / "notes.safetensors"
    notes.write_text("mine")
    trained("CartPole-v1", paceline.Config(steps=64), tmp_path, overwrite=True)
    assert list(pieces(tmp_path)) == [notes.name]
