"""How to make a run's environments, and which adapter serves them."""

import inspect
import logging
import re
import sys
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import load_env_creator

from paceline.envs.claims import Claim, note_second_copy
from paceline.envs.custom import CustomSource
from paceline.envs.foreign import refuse_foreign
from paceline.envs.names import (
    Factory,
    FileFactory,
    find_factory,
    is_vector_form,
    naming_missing_modules,
    register_missing,
    registered_ids,
)
from paceline.envs.parallel import ParallelSource, TupleAgents
from paceline.envs.single import GymnasiumSource
from paceline.envs.source import Source, close_all
from paceline.envs.stacking import StackedSource
from paceline.envs.turns import TurnSource
from paceline.envs.vector import VectorSource
from paceline.errors import InputError, suggest
from paceline.machine import require_memory, resident_memory
from paceline.spaces import MASK_KEY

_COPIES_BETWEEN_ESTIMATES = 128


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
    vector: bool = False
    """Whether the setting of that name is on."""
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
            refuse_foreign(entry)
            if isinstance(entry, str):
                entry, name = find_factory(entry, vector)
            elif is_env(entry):
                entry = partial(_itself, entry)
            elif not callable(entry):
                raise InputError(f"An environment is a name or a function that makes one, not {entry!r:.60}.")
            factories.append(entry)
        name = name if len(entries) == 1 else None
        return Recipe(tuple(factories), dict(arguments or {}), frame_stack, name, vector=vector)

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
            with naming_missing_modules(self.name or "The environment"):
                env = factory(**arguments)
        except (gymnasium.error.UnregisteredEnv, gymnasium.error.DeprecatedEnv):
            if not register_missing(self.registered):
                raise
            return self.make(index, count, seed)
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
        refuse_foreign(env)
        if not is_env(env):
            raise InputError(f"The factory must return an environment, but returned {env!r:.60}.")
        return env

    def open(self, envs: range, seed: int) -> Source:
        """A source of these environments. A batch of a fixed size keeps its own."""
        self._warn_of_idle_settings()
        claim = Claim(sys.intern(str(self.name)) if self.name else self.factories[0])
        made: list[Any] = []
        with ExitStack() as on_failure:
            on_failure.callback(claim.release)
            on_failure.callback(close_all, made)
            made.append(first := self._make_claimed(claim, envs.start, len(envs), seed))
            source: Source
            if isinstance(first, Source | gymnasium.vector.VectorEnv):
                if len(self.factories) > 1:
                    raise InputError("A list of factories must make single environments, not batches.")
                source = (
                    CustomSource(first) if isinstance(first, Source) else VectorSource(first, self._warn_once)
                )
            else:
                tuple_of_agents = _has_paired_tuples(first) and _pays_each_agent(first)
                if _has_paired_tuples(first) and not self._is_made(envs.start):
                    # A fresh copy takes the place of the one that was played, as all the others are fresh.
                    close_all([made.pop()])
                    claim.release()
                    made.append(self._make_claimed(claim, envs.start, len(envs), seed))
                resident = resident_memory()
                for index in envs[1:]:
                    made.append(self._make_claimed(claim, index))
                    if len(made) % _COPIES_BETWEEN_ESTIMATES == 0:
                        size = (resident_memory() - resident) / len(made) * len(envs)
                        require_memory(size, f"{len(envs):,} copies of the environment", "Lower num_envs.")
                source = _adapt(made, tuple_of_agents)
            if self.frame_stack > 1:
                source = StackedSource(source, self.frame_stack)
            on_failure.pop_all()
        _hold_until_closed(source, claim)
        return source

    def _make_claimed(self, claim: Claim, index: int, count: int = 1, seed: int = 0) -> Any:
        try:
            env = self.make(index, count, seed)
        except Exception as error:
            if index or claim.has_open_copies():
                note_second_copy(error)
            raise
        claim.add(env, lent=self._is_made(index))
        return env

    def _is_made(self, index: int) -> bool:
        return getattr(self.factories[index % len(self.factories)], "func", None) is _itself

    def _warn_of_idle_settings(self) -> None:
        if self.vector and not all(map(is_vector_form, self.factories)):
            self._warn_once(
                f"The setting vector has no effect on {self.name or 'a factory'}: "
                "it only chooses the native vector form of a Gymnasium id."
            )
        if self.arguments and any(map(self._is_made, range(len(self.factories)))):
            self._warn_once("env_args have no effect on an environment that is made already. Pass a factory.")

    def _warn_once(self, message: str) -> None:
        if message not in self.warned:
            self.warned.add(message)
            logging.getLogger("paceline").warning(message)


def _hold_until_closed(source: Source, claim: Claim) -> None:
    """Done to the source itself, whatever its class, since a wrapper around it would slow every step."""
    close = source.close

    def close_and_release() -> None:
        vars(source).pop("close", None)  # A cycle would keep the environments alive.
        try:
            close()
        finally:
            claim.release()

    vars(source).update(_claim=claim, close=close_and_release)


def _adapt(envs: list[Any], tuple_of_agents: bool) -> Source:
    if callable(envs[0].action_space):
        return TurnSource(envs) if hasattr(envs[0], "agent_iter") else ParallelSource(envs)
    return ParallelSource([TupleAgents(env) for env in envs]) if tuple_of_agents else GymnasiumSource(envs)


def _has_paired_tuples(env: Any) -> bool:
    pair = env.observation_space, env.action_space
    return all(isinstance(space, gymnasium.spaces.Tuple) for space in pair) and len(pair[0]) == len(pair[1])


def _pays_each_agent(env: Any) -> bool:
    """Tuple spaces may be several agents or one agent's parts. Only a step's reward tells which."""
    first = env.reset(seed=0)
    env.action_space.seed(0)
    with suppress(Exception):  # A random action may be illegal. Then the environment's word must do.
        masks = first[1].get(MASK_KEY)
        legal = None if masks is None else tuple(np.asarray(mask, np.int8) for mask in masks)
        return np.size(env.step(env.action_space.sample(legal))[1]) > 1
    return hasattr(getattr(env, "unwrapped", env), "n_agents")


def is_env(candidate: Any) -> bool:
    if isinstance(candidate, type):
        return False
    return isinstance(candidate, Source) or all(
        hasattr(candidate, name) for name in ("reset", "step", "action_space")
    )


def _itself(env: Any, /, **_: Any) -> Any:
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
