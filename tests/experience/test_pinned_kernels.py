"""The recorder calls its kernels without a look at the types, which is safe only while those never change."""

import numba
import numpy as np

import paceline
from paceline.envs import transforms
from paceline.jit import Pinned, kernel
from paceline.rollout import fused, recorder

RUNS = {
    "CartPole-v1": {"vector": True},
    "Pendulum-v1": {"horizon": 5},
    "Blackjack-v1": {"num_envs": 1},
    "mpe/simple_speaker_listener-v4": {"algo": "mappo", "team_reward": True},
    "classic/tictactoe-v3": {"self_play": True},
}
PINNED = recorder._record, recorder._gather, recorder._commit, fused._decide_now, transforms._rearrange


def test_every_kind_of_environment_gives_the_same_types(monkeypatch):
    seen = {pinned: set() for pinned in PINNED}
    for pinned, signatures in seen.items():

        def call(*arguments, pinned=pinned, signatures=signatures):
            signatures.add(tuple(map(numba.typeof, arguments)))
            return pinned._kernel(*arguments)

        monkeypatch.setattr(pinned, "call", call)
    for env, settings in RUNS.items():
        config = paceline.Config(steps=120, num_envs=2, rollout_steps=30, workers=0).replace(**settings)
        for backend in ("compiled", "torch"):
            paceline.Trainer(env, config.replace(backend=backend, frame_stack=2)).train()
    assert [len(signatures) for signatures in seen.values()] == [1] * len(seen)


def _first(values):
    return values[0]


def test_a_pinned_kernel_answers_as_the_kernel_does():
    pinned = Pinned(kernel(_first))
    assert [pinned.call(np.array([number, 0.0])) for number in (1.5, 2.5)] == [1.5, 2.5]
