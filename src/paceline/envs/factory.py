"""How to make a run's environments, and which adapter steps them."""

import inspect
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import load_env_creator

from paceline.config import Config
from paceline.envs.adapter import Adapter
from paceline.envs.compiled.adapter import CompiledAdapter, time_limit_of, why_uncompiled
from paceline.envs.compiled.single import declaration_of, is_compiled
from paceline.envs.godot.game import argument_warnings
from paceline.envs.godot.source import GodotFactory
from paceline.envs.introspection import has_paired_tuples, is_env, refuse_foreign, rewards_each_agent
from paceline.envs.leases import EnvCache, EnvLease, close_all_caches, note_second_copy
from paceline.envs.names import (
    Factory,
    FileFactory,
    find_factory,
    is_vector_form,
    naming_missing_modules,
    register_missing,
    registered_ids,
)
from paceline.envs.pettingzoo import AECAdapter, ParallelAdapter, TupleAgents
from paceline.envs.single import GymnasiumAdapter
from paceline.envs.source import Source, SourceAdapter
from paceline.envs.transforms import Rearranged
from paceline.envs.vector import VectorAdapter
from paceline.envs.wrappers import (
    MaskGuard,
    MaskNameCheck,
    NamedWrapper,
    hidden_mask,
    inspected_layers,
    refuse_hidden_costs,
    repeated_actions,
)
from paceline.errors import InputError, PacelineError, logger, suggest
from paceline.machine import require_memory, resident_memory
from paceline.spaces import DEFAULT_OPTIONS, ObservationOptions

_COPIES_BETWEEN_ESTIMATES = 128


@dataclass(frozen=True)
class EnvFactory:
    """Makes a run's environments and their adapter. Environment i comes from factory i, cyclically.

    A factory may instead return a whole batch: a vector environment or a `Source`. If it has a parameter
    `num_envs` it is told how many, and then also a `seed` if it has that parameter.
    """

    factories: tuple[Factory, ...]
    arguments: Mapping[str, Any] = field(default_factory=dict)
    frame_stack: int = 1
    name: str | None = None
    registered: Mapping[str, bytes] = field(default_factory=dict)
    """In a worker, the Gymnasium ids registered in the trainer's process, which a factory may use."""
    vector: bool = False
    """The setting `vector`."""
    compile_env: bool = True
    """The setting `compile_env`."""
    wrappers: tuple[NamedWrapper, ...] = ()
    """The setting `wrapper`, innermost first."""
    observations: ObservationOptions = DEFAULT_OPTIONS
    critic_keys: tuple[str, ...] = ()
    """The setting `critic_keys`."""
    needs_costs: bool = False
    """Whether there is a `cost_limit`."""
    resumed: bool = False
    """Whether the run is resumed. It then keeps its wrappers, even if they hide a mask or a cost."""
    checks_mask_names: bool = False
    """Whether to refuse a mask under another name than `action_mask`. New training runs do."""
    inspector: Callable[[Adapter], Adapter] | None = None
    """A wrapper that sees observations before the critic's keys are moved and frames are stacked."""
    warned: set[str] = field(default_factory=set, compare=False)
    """The warnings logged so far. Copies of this factory share the set, so a run logs each once."""
    cache: EnvCache = field(default_factory=EnvCache, compare=False)
    """The environments that `borrow` has left open. Copies of this factory share the cache."""

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"registered": registered_ids()}

    @staticmethod
    def of(
        env: Any, arguments: Mapping[str, Any] | None = None, vector: bool = False, frame_stack: int = 1
    ) -> "EnvFactory":
        """Build one from a name, a factory, a list of those, or an existing environment."""
        entries = list(env) if isinstance(env, list | tuple) else [env]
        if not entries:
            raise InputError("The list of environments is empty.")
        factories = []
        name = None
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
        return EnvFactory(tuple(factories), dict(arguments or {}), frame_stack, name, vector=vector)

    @staticmethod
    def configured(env: Any, config: Config, arguments: Mapping[str, Any]) -> "EnvFactory":
        """Like `of`, with a run's settings applied."""
        factory = EnvFactory.of(env, arguments, config.vector, config.frame_stack)
        return replace(
            factory,
            compile_env=config.compile_env,
            wrappers=tuple(map(NamedWrapper.find, config.wrapper)),
            observations=ObservationOptions(config.drop_keys, config.max_entities),
            critic_keys=config.critic_keys,
            needs_costs=config.cost_limit is not None,
        )

    def for_acting(self) -> "EnvFactory":
        """A copy for use without a critic. The critic's keys are dropped unread, and may be missing."""
        observations = replace(self.observations, drop_keys=(*self.observations.drop_keys, *self.critic_keys))
        return replace(self, observations=observations, critic_keys=())

    @property
    def sized(self) -> bool:
        """Whether the factory makes a batch of any size that is asked for."""
        return "num_envs" in _parameters(self.factories[0]) and "num_envs" not in self.arguments

    def takes(self, arguments: Mapping[str, Any]) -> bool:
        """Whether the first factory's signature admits these keywords."""
        try:
            inspect.signature(_creator(self.factories[0])).bind_partial(**arguments)
        except (TypeError, ValueError):
            return False
        return True

    @property
    def is_godot(self) -> bool:
        return isinstance(self.factories[0], GodotFactory)

    @property
    def in_editor(self) -> bool:
        """Whether it is the Godot editor's game, for which a person must press Play at each opening."""
        return self.factories[0] == GodotFactory(None)

    def refuse_editor(self, what: str) -> None:
        if self.in_editor:
            raise InputError(
                f"{what} needs games that Paceline can start itself, and godot/editor has only the one that "
                "Play starts. Export the game, and use godot/PATH."
            )

    def make(self, index: int = 0, count: int = 1, seed: int = 0) -> Any:
        """Return environment `index` with its wrappers, cached or new. `count` and `seed` are for a batch."""
        factory = self._factory(index)
        arguments = self._arguments(index, count, seed)
        if (cached := self.cache.take(index, arguments)) is not None:
            return cached
        try:
            env = self._call(factory, arguments)
        except Exception as error:
            # If a simulator can be open only once, a trainer that has not begun may be holding it.
            if isinstance(error, PacelineError) or not close_all_caches():
                raise
            env = self._call(factory, arguments)
        return self._wrapped(env)

    def _factory(self, index: int) -> Factory:
        return self.factories[index % len(self.factories)]

    def _arguments(self, index: int, count: int = 1, seed: int = 0) -> dict[str, Any]:
        factory = self._factory(index)
        arguments = dict(self.arguments)
        if isinstance(factory, GodotFactory):
            return factory.arguments_for(index // count, arguments, _batch_seed(seed, 0))
        if self.sized:
            arguments["num_envs"] = count
            if "seed" in _parameters(factory) and "seed" not in arguments:
                arguments["seed"] = _batch_seed(seed, index)
        return arguments

    def _call(self, factory: Factory, arguments: Mapping[str, Any]) -> Any:
        try:
            with naming_missing_modules(self.name or "The environment"):
                env = factory(**arguments)
        except (gymnasium.error.UnregisteredEnv, gymnasium.error.DeprecatedEnv):
            if not register_missing(self.registered):
                raise
            return self._call(factory, arguments)
        except TypeError as error:
            missing = re.search(r"missing \d+ required \S+ arguments?: '(\w+)'", str(error))
            if missing and missing[1] in set(_parameters_behind(factory)) - arguments.keys():
                raise InputError(
                    f"The environment needs the argument {missing[1]!r}. Give it with env_args or --env-arg."
                ) from None
            unknown = re.search(r"unexpected keyword argument '(\w+)'", str(error))
            if not unknown or unknown[1] not in arguments:
                raise
            unset = [name for name in _parameters_behind(factory) if name not in arguments]
            raise InputError(
                f"The environment has no argument {unknown[1]!r}.{suggest(unknown[1], unset)}"
            ) from None
        refuse_foreign(env)
        if not is_env(env):
            raise InputError(f"The factory must return an environment, but returned {env!r:.60}.")
        return env

    def _wrapped(self, env: Any) -> Any:
        with ExitStack() as on_failure:
            on_failure.callback(getattr(env, "close", lambda: None))
            for wrapper in self.wrappers:
                env = wrapper.wrap(env)
                refuse_foreign(env)
                if not is_env(env):
                    raise InputError(
                        f"The wrapper {wrapper.name} must return an environment, but returned {env!r:.60}."
                    )
            on_failure.pop_all()
        return env

    @contextmanager
    def borrow(self, envs: range, seed: int) -> Iterator[Adapter]:
        """Open environments to inspect them. Unless that raises, they are cached for the next `open`."""
        with closing(self.open(envs, seed)) as adapter:
            yield adapter
            self.keep(adapter, envs, seed)

    def keep(self, adapter: Adapter, envs: range, seed: int) -> None:
        """Move an adapter's environments to the cache. `envs` and `seed` are those it was opened with."""
        self.cache.played |= adapter.progress > 0
        first, *others = adapter.lease.release()
        self.cache.keep(envs.start, self._arguments(envs.start, len(envs), seed), first)
        for index, env in enumerate(others, envs.start + 1):
            self.cache.keep(index, self._arguments(index), env)

    def open(self, envs: range, seed: int) -> Adapter:
        """An adapter over the environments with these numbers. A fixed-size batch keeps its size."""
        if self.arguments and any(map(self._is_instance, range(len(self.factories)))):
            raise InputError("env_args cannot change an environment that is made already. Pass a factory.")
        self._warn_of_unused_settings()
        lease = EnvLease(sys.intern(str(self.name)) if self.name else self.factories[0])
        with ExitStack() as on_failure:
            on_failure.callback(lease.close)
            first = self._make_leased(lease, envs.start, len(envs), seed)
            if not isinstance(first, Source | gymnasium.vector.VectorEnv):
                adapter = self._open_copies(lease, envs)
            elif len(self.factories) > 1:
                raise InputError("A list of factories must make single environments, not batches.")
            elif isinstance(first, Source):
                adapter = SourceAdapter(first, self.observations, self._warn_once)
            else:
                adapter = VectorAdapter(first, self.observations)
            adapter.needs_costs = self.needs_costs
            adapter.info = replace(
                adapter.info, compilable=is_compiled(first), has_critic_keys=bool(self.critic_keys)
            )
            if not (self.resumed or adapter.info.compiled):
                adapter = self._guarded(adapter, lease.envs[: len(self.factories)])
            if self.inspector:
                adapter = self.inspector(adapter)
            if (self.critic_keys or self.frame_stack > 1) and not adapter.info.compiled:
                adapter = Rearranged(adapter, self.critic_keys, self.frame_stack)
            adapter.lease = lease
            on_failure.pop_all()
        return adapter

    def _guarded(self, adapter: Adapter, envs: list[Any]) -> Adapter:
        """Add checks for masks and costs that wrappers hide. `envs` has one environment from each factory."""
        if self.checks_mask_names and not (isinstance(envs[0], Source) or is_compiled(envs[0])):
            adapter = MaskNameCheck(adapter)
        for layers in map(inspected_layers, envs):
            if self.needs_costs:
                refuse_hidden_costs(layers)
            hidden, repeated = hidden_mask(layers), repeated_actions(layers)
            if hidden:
                adapter = MaskGuard(adapter, hidden, required=True)
            if repeated:
                adapter = MaskGuard(adapter, repeated, required=False)
            if hidden or repeated:
                break
        return adapter

    def _open_copies(self, lease: EnvLease, envs: range) -> Adapter:
        """Make the other copies, and return their adapter. The lease already holds the first."""
        if is_compiled(lease.envs[0]):
            # Validate the declaration first, so that its errors come before less clear ones.
            declaration_of(lease.envs[0].unwrapped)
        paired_tuples = has_paired_tuples(lease.envs[0])
        tuple_of_agents = paired_tuples and rewards_each_agent(lease.envs[0])
        if paired_tuples and not self._is_instance(envs.start):
            lease.close()  # Replace the copy that was stepped with a fresh one.
            self._make_leased(lease, envs.start)
        copies = lease.envs
        resident = resident_memory()
        for index in envs[1:]:
            self._make_leased(lease, index)
            if len(copies) % _COPIES_BETWEEN_ESTIMATES == 0:
                size = (resident_memory() - resident) / len(copies) * len(envs)
                require_memory(size, f"{len(envs):,} copies of the environment", "Lower num_envs.")
        if tuple_of_agents:
            return ParallelAdapter(list(map(TupleAgents, copies)), self.observations)
        return self._compiled_adapter(copies) if is_compiled(copies[0]) else self._python_adapter(copies)

    def _compiled_adapter(self, copies: list[Any]) -> Adapter:
        reason = why_uncompiled(copies) if self.compile_env else None
        if self.compile_env and not reason and self.inspector:
            return CompiledAdapter(copies, self.observations)
        if self.compile_env and not reason:
            return CompiledAdapter(copies, self.observations, self.critic_keys, self.frame_stack)
        if reason:
            self._warn_once(f"{type(copies[0].unwrapped).__name__} runs uncompiled, because {reason}.")
        adapter = self._python_adapter(copies)
        adapter.info = replace(adapter.info, time_limit=time_limit_of(copies[0]))
        return adapter

    def _python_adapter(self, copies: list[Any]) -> Adapter:
        if not callable(copies[0].action_space):
            return GymnasiumAdapter(copies, self.observations)
        if hasattr(copies[0], "agent_iter"):
            return AECAdapter(copies, self.observations)
        return ParallelAdapter(copies, self.observations)

    def _make_leased(self, lease: EnvLease, index: int, count: int = 1, seed: int = 0) -> Any:
        try:
            env = self.make(index, count, seed)
        except Exception as error:
            if (index or lease.has_open_copies()) and not self.is_godot:
                note_second_copy(error)
            raise
        lease.add(env, lent=self._is_instance(index))
        return env

    def _is_instance(self, index: int) -> bool:
        return getattr(self._factory(index), "func", None) is _itself

    def _warn_of_unused_settings(self) -> None:
        if self.vector and not all(map(is_vector_form, self.factories)):
            self._warn_once(
                f"The setting vector has no effect on {self.name or 'a factory'}: "
                "it only chooses the native vector form of a Gymnasium id."
            )
        if self.is_godot:
            for warning in argument_warnings(self.arguments, self.in_editor):
                self._warn_once(warning)

    def _warn_once(self, message: str) -> None:
        if message not in self.warned:
            self.warned.add(message)
            logger.warning(message)


def _batch_seed(seed: int, index: int) -> int:
    return int(np.random.SeedSequence([seed, index]).generate_state(1)[0] >> 2)


def _itself(env: Any, /, **_: Any) -> Any:
    return env


def _parameters(factory: Factory) -> list[str]:
    """The keyword parameters of a factory that are not bound already."""
    try:
        signature = inspect.signature(factory.load() if isinstance(factory, FileFactory) else factory)
    except (TypeError, ValueError):
        return []
    named = (inspect.Parameter.KEYWORD_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    bound = getattr(factory, "keywords", ())
    return [
        name
        for name, parameter in signature.parameters.items()
        if parameter.kind in named and name not in bound
    ]


def _parameters_behind(factory: Factory) -> list[str]:
    return _parameters(_creator(factory))


def _creator(factory: Any) -> Factory:
    """The factory or, for a registered id, the class that it stands for."""
    with suppress(AttributeError, IndexError, ImportError):
        creator = factory.args[-1].entry_point
        return load_env_creator(creator) if isinstance(creator, str) else creator
    return factory.load() if isinstance(factory, FileFactory) else factory
