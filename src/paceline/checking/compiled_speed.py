"""The speed of a compiled environment. One copy alone would measure the call from Python, and little else."""

from contextlib import closing
from time import monotonic

from paceline.envs import AdapterOptions, EnvFactory, EnvInfo
from paceline.envs.claims import Claim
from paceline.envs.compiled.adapter import CompiledAdapter
from paceline.envs.compiled.simulation import declaration_of
from paceline.sampling import Collector, CollectorConfig, PolicySet

_MOST_COPIES, _MOST_BYTES = 1024, 2**22
_ROUNDS, _SECONDS = 100, 1.0


def compiled_steps_per_s(
    env_factory: EnvFactory, env_info: EnvInfo, options: AdapterOptions, seed: int
) -> float:
    """On one core, with random actions and many copies in each call, as training steps them."""
    with closing(env_factory.make()) as env:
        declaration = declaration_of(env.unwrapped)
        observation_bytes = 4 * declaration.layout.observation.width * len(declaration.agents)
        copies = _MOST_BYTES // (declaration.state_dtype.itemsize + observation_bytes)
        adapter = CompiledAdapter([env] * min(max(copies, 1), _MOST_COPIES))
    adapter.claim = Claim(env_factory)
    policies = PolicySet.for_playing("random", None, env_info)
    collector = Collector(adapter, CollectorConfig(policies, options, seed=seed))
    steps, seconds, deadline = 0, 0.0, monotonic() + _SECONDS
    for _ in range(_ROUNDS):
        collector.run(1)
        rollout, stats = collector.cut()
        steps, seconds = steps + rollout.env_steps, seconds + stats.env_seconds
        if monotonic() > deadline:
            break
    return steps / seconds
