"""Fast PPO, IPPO and MAPPO for any simulator.

The names below are the whole public interface. They are imported on first use, so that
`import paceline` and `paceline --help` stay quick.
"""

import importlib
from typing import TYPE_CHECKING, Any

from paceline.registration import register_environments as _register_environments
from paceline.version import __version__ as __version__

_EXPORTS = {
    "config": ["Config"],
    "envs.compiled.agents": ["CompiledAECEnv", "CompiledParallelEnv"],
    "envs.compiled.single": ["CompiledEnv"],
    "envs.source": ["Source"],
    "errors": ["ClosedError", "EnvError", "InputError", "PacelineError", "WaitTimeoutError", "WorkerError"],
    "rollout.episodes": ["Episode"],
    "rollout.views": ["Rollout", "Segment"],
    "toolkit.buffer": ["Batch", "Buffer"],
    "rollout.trajectory": ["Trajectory"],
    "policy.actor": ["Actor", "Request", "Response"],
    "policy.normalizer": ["Normalizer"],
    "policy.policy": ["Policy"],
    "policy.snapshot": ["Snapshot"],
    "exporting": ["export"],
    "runs.loading": ["load"],
    "toolkit.async_sampler": ["AsyncSampler"],
    "inference.server": ["InferenceServer"],
    "toolkit.sampler": ["Bound", "Sampler"],
    "serving": ["Client", "Server"],
    "training.callbacks": ["Callback"],
    "training.csv_log": ["CsvLog"],
    "evaluation.comparison": ["Comparison", "compare"],
    "evaluation.episodes": ["evaluate"],
    "evaluation.results": ["Evaluation"],
    "imitation": ["Imitation", "imitate"],
    "toolkit.learner": ["Learner"],
    "training.trainer": ["Trainer"],
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = sorted(_HOMES)
_register_environments()

if TYPE_CHECKING:
    from paceline.config import Config as Config
    from paceline.envs.compiled.agents import CompiledAECEnv as CompiledAECEnv
    from paceline.envs.compiled.agents import CompiledParallelEnv as CompiledParallelEnv
    from paceline.envs.compiled.single import CompiledEnv as CompiledEnv
    from paceline.envs.source import Source as Source
    from paceline.errors import ClosedError as ClosedError
    from paceline.errors import EnvError as EnvError
    from paceline.errors import InputError as InputError
    from paceline.errors import PacelineError as PacelineError
    from paceline.errors import WaitTimeoutError as WaitTimeoutError
    from paceline.errors import WorkerError as WorkerError
    from paceline.evaluation.comparison import Comparison as Comparison
    from paceline.evaluation.comparison import compare as compare
    from paceline.evaluation.episodes import evaluate as evaluate
    from paceline.evaluation.results import Evaluation as Evaluation
    from paceline.exporting import export as export
    from paceline.imitation import Imitation as Imitation
    from paceline.imitation import imitate as imitate
    from paceline.inference.server import InferenceServer as InferenceServer
    from paceline.policy.actor import Actor as Actor
    from paceline.policy.actor import Request as Request
    from paceline.policy.actor import Response as Response
    from paceline.policy.normalizer import Normalizer as Normalizer
    from paceline.policy.policy import Policy as Policy
    from paceline.policy.snapshot import Snapshot as Snapshot
    from paceline.rollout.episodes import Episode as Episode
    from paceline.rollout.trajectory import Trajectory as Trajectory
    from paceline.rollout.views import Rollout as Rollout
    from paceline.rollout.views import Segment as Segment
    from paceline.runs.loading import load as load
    from paceline.serving import Client as Client
    from paceline.serving import Server as Server
    from paceline.toolkit.async_sampler import AsyncSampler as AsyncSampler
    from paceline.toolkit.buffer import Batch as Batch
    from paceline.toolkit.buffer import Buffer as Buffer
    from paceline.toolkit.learner import Learner as Learner
    from paceline.toolkit.sampler import Bound as Bound
    from paceline.toolkit.sampler import Sampler as Sampler
    from paceline.training.callbacks import Callback as Callback
    from paceline.training.csv_log import CsvLog as CsvLog
    from paceline.training.trainer import Trainer as Trainer


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'paceline' has no attribute {name!r}")
    globals()[name] = value = getattr(importlib.import_module(f"paceline.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return [*_HOMES, "__version__"]
