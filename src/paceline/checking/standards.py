"""Gymnasium's and PettingZoo's own checkers."""

import io
import re
import sys
import warnings
from contextlib import closing, redirect_stdout
from typing import Any

import gymnasium
from gymnasium.utils import env_checker

from paceline.envs import EnvFactory
from paceline.envs.compiled.simulation import Simulation
from paceline.training.diagnostics.findings import Findings, described

_CYCLES = 30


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
