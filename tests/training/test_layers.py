"""Memory, grids, lists and the other layers, from training to serving, as a user joins them."""

import subprocess
import sys
from contextlib import closing
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

import paceline
from paceline.cli import main
from tests.games import Watcher, bits, tiny, trained
from tests.probes import Probe, Spot
from tests.runs.kept_runs import LAYERS, scene, scene_at
from tests.serving.harness import Caller

SCENE = "tests.runs.kept_runs:scene"
EVERYTHING = LAYERS | {"recurrent": "gru", "recurrent_size": 5, "chunk_length": 3, "schedule": "constant"}


def board(side=6, dtype=np.int8):
    space = spaces.Box(0, 3, (side, side), dtype)
    return Probe(observation_space=space, observe=lambda step: np.full((side, side), step % 4, dtype))


def convolved(policy):
    return any("branches" in name for name in policy.snapshot.weights)


class Nearest(gymnasium.Env):
    """One step, which pays for naming the side of the nearest of up to eight foes."""

    observation_space = spaces.Sequence(spaces.Box(-50, 50, (1,)), stack=True)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.foes = self.np_random.uniform(-50, 50, (self.np_random.integers(1, 9), 1)).astype(np.float32)
        return self.foes, {}

    def step(self, action):
        return self.foes, float(action == (self.foes.flat[abs(self.foes).argmin()] > 0)), True, False, {}


class Beside(gymnasium.Env):
    """One step, which pays for naming the side of the player (7) on which the key (200) lies."""

    observation_space, action_space = spaces.Box(0, 255, (5, 5), np.uint8), spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.board = self.np_random.choice(np.uint8([8, 201]), (5, 5), p=[0.9, 0.1])
        self.side, (row, column) = self.np_random.integers(4), self.np_random.integers(1, 4, 2)
        down, right = [(0, 1), (1, 0), (0, -1), (-1, 0)][self.side]
        self.board[row, column], self.board[row + down, column + right] = 7, 200
        return self.board, {}

    def step(self, action):
        return self.board, float(action == self.side), True, False, {}


@pytest.mark.learns
def test_a_list_is_learned_from():
    policy = trained(Nearest, paceline.Config(steps=16_000, workers=0)).policy()
    assert paceline.evaluate(policy, Nearest, 300).mean_return > 0.9


@pytest.mark.learns
@pytest.mark.parametrize(("grid", "least", "most"), [("auto", 0.95, 1), ("flat", 0, 0.5)])
def test_codes_that_are_close_as_numbers_are_told_apart_anywhere_on_a_grid(grid, least, most):
    policy = trained(Beside, paceline.Config(steps=20_000, workers=0, grid=grid)).policy()
    assert least <= paceline.evaluate(policy, Beside, 200).mean_return <= most


def test_threads_workers_and_a_resume_change_no_bit(tmp_path):
    watcher = Watcher()
    whole = trained(SCENE, tiny(4, threads=1, **EVERYTHING), callbacks=[watcher])
    trained(SCENE, tiny(2, threads=3, workers=2, **EVERYTHING), tmp_path)
    with paceline.Trainer.resume(tmp_path, steps=4 * 28, workers=3, worker_kind="thread") as resumed:
        resumed.train()
    assert bits(resumed.policy()) == bits(whole.policy())
    assert all(line["kl"] > 0 for line in watcher.lines)


def test_all_of_it_trains_evaluates_and_exports_without_torch(tmp_path):
    program = "import sys; sys.modules['torch'] = None; from paceline.cli import main; sys.exit(main())"
    network = "--grid conv --recurrent lstm --layer-norm --activation elu --hidden 4 --critic-hidden 3 3"
    for command in (
        f"train {SCENE} --steps 28 --num-envs 4 --rollout-steps 7 {network} --out",
        "eval --episodes 2",
        f"export --critic --out {tmp_path / 'policy.onnx'}",
    ):
        subprocess.run([sys.executable, "-c", program, *command.split(), tmp_path / "run"], check=True)
    weights = paceline.load(tmp_path / "run").snapshot.weights
    assert (weights["actor.0.norm.weight"].shape, weights["critic.1.weight"].shape) == ((4,), (3, 3))
    assert (tmp_path / "policy.onnx").exists()


def test_a_run_of_the_torch_backend_acts_alike_on_the_compiled_one(tmp_path):
    on_torch = trained(SCENE, tiny(backend="torch", **EVERYTHING), tmp_path).policy().episode()
    compiled = paceline.load(tmp_path, backend="compiled").episode()
    for step in range(4):
        assert compiled.value(scene_at(step)) == pytest.approx(on_torch.value(scene_at(step)), abs=1e-4)


def test_a_served_policy_acts_as_the_loaded_one(tmp_path):
    policy, memory, served = trained(SCENE, tiny(**EVERYTHING), tmp_path).policy(), None, {}
    with paceline.Server.load(tmp_path, port=0) as server, closing(Caller(server.url)) as caller:
        for step in range(4):
            action, memory = policy.step(scene_at(step), memory)
            served = caller.ok("/v1/act", {"observation": scene_at(step), "memory": served.get("memory")})
            assert (served["action"], served["memory"]) == (action, memory.tolist())


@pytest.mark.parametrize(
    ("env", "arguments", "expected"),
    [
        (board, {}, True),
        (lambda: board(side=2), {}, False),
        (lambda: board(dtype=np.float32), {}, False),
        (board, {"actor": torch.nn.Linear(36, 2)}, False),
        (board, {"loss": lambda minibatch, outputs, terms: terms}, True),
    ],
)
def test_auto_chooses_by_the_space_and_never_for_own_modules(env, arguments, expected):
    assert convolved(trained(env, tiny(1), **arguments).policy()) == expected


def test_auto_keeps_the_network_of_a_parent_and_another_choice_is_refused(tmp_path):
    trained(board, tiny(1, grid="flat"), tmp_path)
    child = trained(board, tiny(1), init_from=tmp_path)
    assert not convolved(child.policy())
    with pytest.raises(paceline.InputError, match="not trained with grid conv"):
        trained(board, tiny(1, grid="conv"), init_from=tmp_path)


def test_own_code_gets_lists_padded_and_may_follow_convolutions():
    class Encoder(torch.nn.Module):
        def forward(self, observation):
            entities, present = observation["foes"]
            assert (entities.shape[1:], present.shape[1:]) == ((3, 2), (3,))
            assert not entities[present == 0].any()
            return entities.sum(1)

    def loss(minibatch, outputs, terms):
        assert minibatch.observations["tiles"].shape[1:] == (2, 2, 2)
        return terms

    assert not convolved(trained(scene, tiny(max_entities=3), encoder=Encoder()).policy())
    assert convolved(trained(scene, tiny(grid="conv"), critic=torch.nn.LazyLinear(1), loss=loss).policy())
    with pytest.raises(paceline.InputError, match="grid conv cannot be combined with your own encoder"):
        trained(scene, tiny(grid="conv"), encoder=Encoder())


def test_check_says_how_grids_and_lists_are_read(capsys):
    assert main(["check", SCENE, "--grid", "conv", "--layer-norm"]) == 0
    printed = " ".join(capsys.readouterr().out.split())
    assert "pooled entities, convolutions on 2×2×1 numbers, " in printed
    assert "convolutions on 2×2×2 integers" in printed


def test_a_learner_warns_of_a_grid_that_is_not_stacked_and_reads_it_as_it_is(caplog):
    space = spaces.Box(0, 3, (3, 5, 7), np.int8)
    with paceline.Learner(space, spaces.Discrete(2), paceline.Config(frame_stack=4)) as learner:
        (block,) = learner.policy().snapshot.architecture.feature_map.blocks.values()
    assert block.grid == (5, 7, 3)
    assert "frame_stack has no effect on a Learner" in caplog.text


def test_the_child_of_a_grid_network_remembers_its_own_dropped_keys():
    def named(**extra):
        space = spaces.Dict(board=board().observation_space, **extra)
        return Probe(observation_space=space, observe=lambda step: {"board": np.eye(6), "name": "orc"})

    with_name = partial(named, name=spaces.Text(9))
    parent = trained(named, tiny(1)).policy()
    child = trained(with_name, tiny(1, drop_keys="name"), init_from=parent).policy()
    assert convolved(child)
    assert (
        paceline.evaluate(child, with_name, 2).mean_return == paceline.evaluate(child, named, 2).mean_return
    )


@pytest.mark.parametrize(("highest", "warns"), [(2, False), (3, False), (4, True)])
def test_codes_that_a_parent_does_not_know_get_a_warning(highest, warns, caplog):
    def changed():
        return Probe(
            observation_space=spaces.Box(0, highest, (6, 6), np.int8), observe=lambda step: np.eye(6)
        )

    trained(changed, tiny(1), init_from=trained(board, tiny(1)).policy())
    assert ("knows only the category codes of Box(0, 3," in caplog.text) == warns


def test_conv_says_that_an_image_is_too_large_for_it(caplog):
    paceline.Trainer(lambda: board(33, np.uint8), tiny(grid="conv")).close()
    assert "at most 32 for an image" in caplog.text


@pytest.mark.parametrize("flags", ["--steps 12k", "--steps 2k --algo dqn"])
def test_pictures_are_learned_and_exported_to_c_without_torch(flags, tmp_path):
    program = "import sys; sys.modules['torch'] = None; from paceline.cli import main; sys.exit(main())"
    for command in (f"train tests.probes:Spot {flags} --out", f"export --out {tmp_path / 'policy.h'}"):
        subprocess.run([sys.executable, "-c", program, *command.split(), tmp_path / "run"], check=True)
    assert paceline.evaluate(paceline.load(tmp_path / "run"), Spot, 200).mean_return > 0.9
    assert (tmp_path / "policy.h").exists()
