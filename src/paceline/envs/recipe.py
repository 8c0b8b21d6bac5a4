"""How to make a run's environments, and which adapter serves them."""

import inspect
import logging
import re
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import load_env_creator

from paceline.envs.custom import CustomSource
from paceline.envs.names import Factory, FileFactory, find_factory, register_missing, registered_ids
from paceline.envs.parallel import ParallelSource, TupleAgents
from paceline.envs.single import GymnasiumSource
from paceline.envs.source import Source, close_all
from paceline.envs.stacking import StackedSource
from paceline.envs.turns import TurnSource
from paceline.envs.vector import VectorSource
from paceline.errors import InputError, suggest
from paceline.spaces import MASK_KEY


@dataclass(frozen=True)
class Recipe:
    """Environment number i comes from factory i, the list repeating.

    A factory may instead return a whole batch: a vector environment or a `Source`. If it has a parameter
    `num_envs` it is told how many, and then also a `seed` if it has that parameter.
    """

    factories: tuple[Factory, ...]
    arguments: Mapping[str, Any] = field(default_factory=dict)
    frame_stack: int = 1
    name: str | None = None
    registered: Mapping[str, bytes] = field(default_factory=dict)
    """In a worker's process, the ids of the trainer's process. A factory may call `gymnasium.make` on one."""
    warned: set[str] = field(default_factory=set, compare=False)
    """The warnings that were given. A run opens its environments many times, and its recipes share this."""

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"registered": registered_ids()}

    @staticmethod
    def of(
        env: Any, arguments: Mapping[str, Any] | None = None, vector: bool = False, frame_stack: int = 1
    ) -> "Recipe":
        """From a name, a factory, a list of those, or an environment that is made already."""
        entries = list(env) if isinstance(env, list | tuple) else [env]
        if not entries:
            raise InputError("The list of environments is empty.")
        factories, name = [], None
        for entry in entries:
            if isinstance(entry, str):
                entry, name = find_factory(entry, vector)
            elif is_env(entry):
                entry = partial(_itself, entry)
            elif not callable(entry):
                raise InputError(f"An environment is a name or a function that makes one, not {entry!r:.60}.")
            factories.append(entry)
        return Recipe(
            tuple(factories), dict(arguments or {}), frame_stack, name if len(entries) == 1 else None
        )

    @property
    def sized(self) -> bool:
        """Whether the factory makes a batch of any size that is asked for."""
        return "num_envs" in _parameters(self.factories[0]) and "num_envs" not in self.arguments

    def make(self, index: int = 0, count: int = 1, seed: int = 0) -> Any:
        """What one call of a factory gives."""
        factory, arguments = self.factories[index % len(self.factories)], dict(self.arguments)
        if self.sized:
            own_seed = int(np.random.SeedSequence([seed, index]).generate_state(1)[0] >> 2)
            arguments = (
                {"num_envs": count}
                | ({"seed": own_seed} if "seed" in _parameters(factory) else {})
                | arguments
            )
        try:
            env = factory(**arguments)
        except (gymnasium.error.UnregisteredEnv, gymnasium.error.DeprecatedEnv):
            if not register_missing(self.registered):
                raise
            return self.make(index, count, seed)
        except gymnasium.error.DependencyNotInstalled as error:
            raise InputError(str(error)) from None
        except TypeError as error:
            missing = re.search(r"missing \d+ required \S+ arguments?: '(\w+)'", str(error))
            if missing and missing[1] in set(_parameters_behind(factory)) - arguments.keys():
                raise InputError(
                    f"The environment needs the argument {missing[1]!r}. Give it with env_args or --env-arg."
                ) from None
            unknown = re.search(r"unexpected keyword argument '(\w+)'", str(error))
            if not unknown or unknown[1] not in arguments:
                raise
            hint = suggest(
                unknown[1], [each for each in _parameters_behind(factory) if each not in arguments]
            )
            raise InputError(f"The environment has no argument {unknown[1]!r}.{hint}") from None
        if not is_env(env):
            raise InputError(f"The factory must return an environment, but returned {env!r:.60}.")
        return env

    def open(self, envs: range, seed: int) -> Source:
        """A source of these environments. A batch of a fixed size keeps its own."""
        with ExitStack() as on_failure:
            first = self.make(envs.start, len(envs), seed)
            on_failure.callback(close_all, made := [first])
            source: Source
            if isinstance(first, Source | gymnasium.vector.VectorEnv):
                if len(self.factories) > 1:
                    raise InputError("A list of factories must make single environments, not batches.")
                source = (
                    CustomSource(first) if isinstance(first, Source) else VectorSource(first, self._warn_once)
                )
            else:
                made.extend(map(self.make, envs[1:]))
                source = self._adapt(made)
            on_failure.pop_all()
        return StackedSource(source, self.frame_stack) if self.frame_stack > 1 else source

    def _warn_once(self, message: str) -> None:
        if message not in self.warned:
            self.warned.add(message)
            logging.getLogger("paceline").warning(message)

    def _adapt(self, envs: list[Any]) -> Source:
        if len({id(getattr(env, "unwrapped", env)) for env in envs}) < len(envs):
            raise InputError("The same environment object was given twice. The factory must make a new one.")
        if callable(envs[0].action_space):
            return TurnSource(envs) if hasattr(envs[0], "agent_iter") else ParallelSource(envs)
        if self._pays_each_agent(envs[0]):
            return ParallelSource([TupleAgents(env) for env in envs])
        return GymnasiumSource(envs)

    def _pays_each_agent(self, env: Any) -> bool:
        """Tuple spaces may be several agents or one agent's parts. Only a step's reward tells which."""
        pair = env.observation_space, env.action_space
        if not all(isinstance(space, gymnasium.spaces.Tuple) for space in pair) or len(pair[0]) != len(
            pair[1]
        ):
            return False
        spare = self.make()
        with ExitStack() as stack:
            if spare is not env:
                stack.callback(close_all, [spare])
            first = spare.reset(seed=0)
            spare.action_space.seed(0)
            with suppress(Exception):  # A random action may be illegal. Then the environment's word must do.
                masks = first[1].get(MASK_KEY)
                legal = None if masks is None else tuple(np.asarray(mask, np.int8) for mask in masks)
                return np.size(spare.step(spare.action_space.sample(legal))[1]) > 1
        return hasattr(env.unwrapped, "n_agents")


def is_env(candidate: Any) -> bool:
    if isinstance(candidate, type):
        return False
    return isinstance(candidate, Source) or all(
        hasattr(candidate, name) for name in ("reset", "step", "action_space")
    )


def _itself(env: Any) -> Any:
    return env


def _parameters(factory: Any) -> list[str]:
    """The keywords that a factory leaves open."""
    try:
        parameters = inspect.signature(
            factory.load() if isinstance(factory, FileFactory) else factory
        ).parameters
    except (TypeError, ValueError):
        return []
    named = (inspect.Parameter.KEYWORD_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    bound = getattr(factory, "keywords", ())
    return [name for name, each in parameters.items() if each.kind in named and name not in bound]


def _parameters_behind(factory: Any) -> list[str]:
    """The keywords of a factory or, for a registered id, of the class that it stands for."""
    with suppress(AttributeError, IndexError, ImportError):
        creator = factory.args[-1].entry_point
        return _parameters(load_env_creator(creator) if isinstance(creator, str) else creator)
    return _parameters(factory)
