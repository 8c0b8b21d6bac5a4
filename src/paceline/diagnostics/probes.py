"""The checks of `paceline check` on what an environment returns, with Gymnasium's and PettingZoo's own."""

import io
import re
import sys
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, redirect_stdout
from dataclasses import dataclass
from typing import Any

import gymnasium
import numpy as np
from gymnasium.utils import env_checker

from paceline.diagnostics.environment import InspectedEnvFactory
from paceline.diagnostics.findings import Findings, described
from paceline.envs import EnvFactory
from paceline.envs.compiled.single import Simulation
from paceline.envs.source import Source

_CYCLES = 30


@dataclass(frozen=True)
class ProbedEnvFactory(InspectedEnvFactory):
    """Makes environments that add to `findings` while they are played."""

    def make(self, index: int = 0, count: int = 1, seed: int = 0) -> Any:
        env = super().make(index, count, seed)
        if not isinstance(env, Source) and hasattr(env, "__dict__"):
            probe = _Probe(self.findings)
            if hasattr(env, "agent_iter"):
                vars(env).update(observe=probe.wrap(env.observe, whole=True))
            else:
                vars(env).update(reset=probe.wrap(env.reset), step=probe.wrap(env.step))
        return env


class _Probe:
    def __init__(self, findings: Findings) -> None:
        self._findings = findings
        self._returned: deque[list[tuple[Any, Any]]] = deque(maxlen=4)

    def wrap(self, method: Callable[..., Any], whole: bool = False) -> Callable[..., Any]:
        """The method returns an observation: as its `whole` result, or first in a tuple."""

        def watched(*arguments: Any, **keywords: Any) -> Any:
            result = method(*arguments, **keywords)
            if whole:
                self._inspect(result)
            elif isinstance(result, tuple) and result:
                self._inspect(result[0])
            return result

        return watched

    def _inspect(self, observation: Any) -> None:
        if any(array.tobytes() != content for each in self._returned for array, content in each):
            self._findings.warn(
                "changed_in_place",
                "An observation was changed in place after it had been returned. Paceline copies it in time, "
                "but wrappers that keep observations see the wrong ones. Return a copy.",
            )
        self._returned.append([(array, array.tobytes()) for array in _arrays(observation)])


def _arrays(value: Any) -> Iterator[Any]:
    if isinstance(value, np.ndarray):
        yield value
    elif isinstance(value, Mapping):
        yield from _arrays(list(value.values()))
    elif isinstance(value, tuple | list):
        for each in value:
            yield from _arrays(each)


def check_standards(env_factory: EnvFactory, masked: bool, findings: Findings) -> None:
    """Report their errors as warnings, since Paceline has already run the environment.

    Their own warnings are ignored: they concern style, and most standard environments trigger some.
    """
    with closing(env_factory.make()) as env, warnings.catch_warnings(), redirect_stdout(io.StringIO()):
        warnings.simplefilter("ignore")
        is_gymnasium = isinstance(env, gymnasium.Env)
        if masked and isinstance(env, Simulation) and not is_gymnasium:
            return  # Paceline shapes its masks, and PettingZoo's checker cannot read those of bits.
        try:
            if is_gymnasium:
                _check_gymnasium(env, masked)
            elif "pettingzoo" in sys.modules:
                _check_pettingzoo(env)
        except Exception as error:
            has_message = isinstance(error, AssertionError | gymnasium.error.Error) and str(error) != ""
            text = re.sub(r"\s+", " ", str(error) if has_message else described(error))
            findings.warn("api", f"{'Gymnasium' if is_gymnasium else 'PettingZoo'}'s checker: {text:.400}")


def _check_gymnasium(env: Any, masked: bool) -> None:
    if masked:  # The whole checker would take illegal actions.
        env_checker.check_reset_return_type(env)
        env_checker.check_reset_options(env)
    else:
        env_checker.check_env(env, skip_render_check=True, skip_close_check=True)


def _check_pettingzoo(env: Any) -> None:
    import pettingzoo
    from pettingzoo.test import api_test, parallel_api_test

    if isinstance(env, pettingzoo.AECEnv):
        api_test(env, _CYCLES)
    elif isinstance(env, pettingzoo.ParallelEnv):
        parallel_api_test(env, _CYCLES)
