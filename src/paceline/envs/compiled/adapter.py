"""The adapter that steps compiled environments, all in one call."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import gymnasium
import numba
import numpy as np

from paceline.envs.adapter import Adapter, EnvInfo, RolloutOptions, StepError
from paceline.envs.compiled import kernels
from paceline.envs.compiled.arguments import Params, as_struct, same_params, with_options
from paceline.envs.compiled.comparison import compare_with_python
from paceline.envs.compiled.declaration import Declaration, Form
from paceline.envs.compiled.entries import ENTRY, PROGRAM, ROLES, compiled_entries, new_scratch
from paceline.envs.compiled.single import Simulation, declaration_of, is_compiled, own_params
from paceline.envs.results import joint_state
from paceline.envs.steps import COST_KEY, NONE, SUCCESS_KEY, UNBOUNDED, WAIT, Steps
from paceline.envs.transforms import new_rearrangement, rearranged_layout, spans_between
from paceline.errors import InputError
from paceline.jit.structs import Struct, address_of
from paceline.machine import require_memory
from paceline.spaces import DEFAULT_OPTIONS, Array, Layout, ObservationOptions

# These change nothing but the time limit. `gymnasium.make` adds three, and the last only counts.
_PLAIN_WRAPPERS = (
    gymnasium.wrappers.OrderEnforcing,
    gymnasium.wrappers.PassiveEnvChecker,
    gymnasium.wrappers.TimeLimit,
    gymnasium.wrappers.RecordEpisodeStatistics,
)
_STEPPING_METHODS = ("reset", "step", "state", "action_masks")
_SAVED_POSITION = ("seed", "drawn", "tick", "mover")
_OWN_PACKAGES = ("paceline.", "pettingzoo.")
_TURN_METHODS = (*_STEPPING_METHODS, "observe", "last")

_MOST_COMPARED = 4


def time_limit_of(env: Any) -> int | None:
    """The lowest of a compiled environment's own limit and those of its `TimeLimit` wrappers."""
    limits = [env.unwrapped.time_limit]
    while isinstance(env, gymnasium.Wrapper):
        limits.append(vars(env).get("_max_episode_steps"))
        env = env.env
    return min((limit for limit in limits if limit), default=None)


def why_uncompiled(envs: Sequence[Any]) -> str | None:
    """The reason why these environments must run as Python, or None if they can be compiled."""
    if numba.config.DISABLE_JIT:  # type: ignore[attr-defined]
        return "NUMBA_DISABLE_JIT is set"
    if not all(map(is_compiled, envs)):
        return "some of the environments are not compiled ones"
    for env in envs:
        while type(env) in _PLAIN_WRAPPERS:
            env = env.env
        if not isinstance(env, Simulation):
            return f"it has the wrapper {type(env).__name__}"
        methods = _TURN_METHODS if hasattr(env, "agent_iter") else _STEPPING_METHODS
        for name in methods:
            method = getattr(env, name, None)
            if callable(method) and not str(getattr(method, "__module__", "")).startswith(_OWN_PACKAGES):
                return f"it has a method {name} of its own"
    first = declaration_of(envs[0].unwrapped)
    if any(time_limit_of(env) != time_limit_of(envs[0]) or not first.fits(env.unwrapped) for env in envs[1:]):
        return "its copies differ in more than their parameters"
    return None


class CompiledAdapter(Adapter):
    """Steps compiled environments in one kernel. Their states are arrays, and the objects stay untouched."""

    def __init__(
        self,
        envs: Sequence[Any],
        options: ObservationOptions = DEFAULT_OPTIONS,
        critic_keys: tuple[str, ...] = (),
        frames: int = 1,
    ) -> None:
        self.declaration = declaration = declaration_of(envs[0].unwrapped)
        self.num_envs = count = len(envs)
        declared = declaration.layout
        self._frame_layout = Layout.of(declared.observation.space, declared.action.space, options)
        self.layout = rearranged_layout(self._frame_layout, critic_keys, frames)
        multi_agent = declaration.form != Form.SINGLE
        self.info = EnvInfo(
            multi_agent=multi_agent,
            roster=declaration.agents if multi_agent else (),
            time_limit=time_limit_of(envs[0]),
            turn_based=declaration.form == Form.TURNS,
            compiled=True,
            restartable=True,
        )
        self.programs = Programs(
            declaration, [own_params(env.unwrapped) for env in envs], self.info.time_limit
        )
        size = declaration.state_dtype.itemsize
        require_memory(count * size, f"The states of {count:,} environments", "Lower num_envs.")
        self._states = np.zeros((count, size), np.uint8)
        self._positions = np.zeros(count, kernels.POSITION)
        self._counters = np.zeros(4, np.int64)
        agents = declaration.agents * count
        self._steps = Steps(len(agents), self.layout.row_width, self.layout.action.logits)
        self._rearrangement = new_rearrangement(self._frame_layout, self.layout, frames, len(agents))
        self._steps.agents = dict(enumerate(agents))
        self.configure(RolloutOptions())

    @property
    def progress(self) -> int:  # type: ignore[override]
        return self._counters.item(kernels.PROGRESS)

    def configure(self, options: RolloutOptions) -> None:
        super().configure(options)
        declaration = self.declaration
        steps = self._steps
        count = self.num_envs
        info_names = declaration.info_names if options.infos or SUCCESS_KEY in declaration.info_names else ()
        actions = np.zeros((len(steps.events), self.layout.action.width))
        rearranges, frame_layout = self.layout != self._frame_layout, self._frame_layout
        frames = np.zeros((len(steps.events), frame_layout.row_width), np.float32)
        self.batch = kernels.EnvBatch(
            agents=len(declaration.agents),
            turn_based=self.info.turn_based,
            time_limit=self.info.time_limit or UNBOUNDED,
            horizon=options.horizon or UNBOUNDED,
            masked="action_mask" in declaration.functions or frame_layout.observation.has_mask,
            cost_column=info_names.index(COST_KEY) if COST_KEY in info_names else NONE,
            success_column=info_names.index(SUCCESS_KEY) if SUCCESS_KEY in info_names else NONE,
            states=self._states,
            positions=self._positions,
            programs=self.programs.current,
            upcoming=self.programs.upcoming,
            scratch=new_scratch(declaration),
            counters=self._counters,
            action_bounds=declaration.action_bounds,
            whole_actions=declaration.actions_form[0].kind == "i",
            actions=actions,
            integer_actions=actions.view(np.int64),
            events=steps.events,
            drops=frame_layout != declaration.layout,
            kept_parts=spans_between(declaration.layout, frame_layout),
            declared=np.zeros(declaration.layout.row_width, np.float32),
            frames=frames if rearranges else steps.observations,
            rearranges=rearranges,
            rearrangement=self._rearrangement,
            observations=steps.observations,
            masks=steps.masks,
            global_states=np.zeros((count, self._state_size(options)), np.float32),
            infos=np.zeros((count, len(info_names))),
        )

    def reset(self, envs: Array, seeds: Array, options: dict[str, Any] | None) -> None:
        positions = self._positions
        # Steps are left pending only after an error, which abandoned their episodes.
        positions["pending"][positions["pending"] == kernels.STEP] = kernels.IDLE
        self.programs.follow(envs, options)
        positions["seed"][envs] = seeds
        positions["pending"][envs] = kernels.RESET

    def send(self, envs: Array, actions: Any) -> None:
        """Accept these environments' actions. With several agents, `envs` holds their slots."""
        rows = np.empty((len(envs), self.layout.action.width), np.float32)
        for part in self.layout.action.parts:
            part.view(rows)[...] = self.layout.action.find(actions, part.path)
        kernels.take_actions(self.batch, np.ascontiguousarray(envs), rows)

    def receive(self) -> Steps:
        with self.running():
            kernels.step_envs(self.batch)
        return self.results()

    @contextmanager
    def running(self) -> Iterator[None]:
        """Turn an exception in the user's compiled code into an error that names its environment."""
        try:
            yield
        except Exception as error:
            role = ROLES[self._counters[kernels.RUNNING_ROLE]]
            raise StepError(
                f"{self.declaration.functions[role].__qualname__} raised {type(error).__name__}: {error}. "
                "For a traceback, turn the setting compile_env off",
                self._counters.item(kernels.RUNNING_ENV),
            ) from error

    def results(self) -> Steps:
        """The events that the latest `step_envs` wrote."""
        steps = self._steps
        batch = self.batch
        steps.count = self._counters.item(kernels.EVENTS)
        envs = steps.env[: steps.count : batch.agents]
        if batch.global_states.size:
            steps.states = dict(zip(envs.tolist(), batch.global_states[envs], strict=True))
        if batch.infos.size:
            steps.annotated = True
            names = self.declaration.info_names
            steps.infos = {
                event: dict(zip(names, batch.infos[env].tolist(), strict=True))
                for event, env in enumerate(steps.env[: steps.count].tolist())
                if self._positions["tick"][env] and steps.events["status"][event] != WAIT
            }
        return steps

    def save(self) -> dict[str, Any]:
        """Each environment's state and position, as a checkpoint holds them."""
        positions = self._positions.copy()
        return {"state": self._states.copy()} | {name: positions[name] for name in _SAVED_POSITION}

    def load(self, envs: Array, saved: dict[str, Any], options: Sequence[Any]) -> None:
        """Restore these environments from `save`, in episodes that were reset with `options`."""
        self._states[envs] = saved["state"]
        for name in _SAVED_POSITION:
            self._positions[name][envs] = saved[name]
        for index, episode_options in enumerate(options):
            self.programs.follow(envs[index : index + 1], episode_options)
        self.programs.current[envs] = self.programs.upcoming[envs]

    def load_frames(self, slots: Array, observations: Array) -> None:
        """Restore frame stacks from what these agents saw at their last decisions."""
        earlier = self._rearrangement.earlier
        earlier[slots] = observations[:, : earlier.shape[1]]
        self._rearrangement.has_earlier[slots] = True

    def _state_size(self, options: RolloutOptions) -> int:
        if not options.state:
            return 0
        if not self.info.multi_agent or "global_state" in self.declaration.functions:
            return int(np.prod(self.declaration.state_shape))
        if options.roster != self.info.roster:
            raise InputError(f"roster must be the environment's possible_agents, {list(self.info.roster)}.")
        return len(joint_state(dict.fromkeys(self.info.roster, self._frame_layout.observation), {}))


class Programs:
    """The addresses of each environment's parameters and compiled functions.

    Kernels hold only addresses, so this keeps the parameters alive while an episode may use them.
    """

    def __init__(self, declaration: Declaration, params: Sequence[Params], time_limit: int | None) -> None:
        self.current, self.upcoming = np.zeros((2, len(params)), PROGRAM)
        self._declaration = declaration
        self._distinct: list[Params] = []
        self._kind_of_env = np.zeros(len(params), np.int64)
        for env, own in enumerate(params):
            if not self._distinct or not same_params(own, self._distinct[-1]):
                self._distinct.append(own)
            self._kind_of_env[env] = len(self._distinct) - 1
        self._entries: dict[type[Struct], dict[str, Any]] = {}
        self._structs: dict[int, Struct] = {}
        self._build(None)
        cases = [
            (case_params, self._entries[type(as_struct(case_params))])
            for case_params in self._distinct[:_MOST_COMPARED]
        ]
        compare_with_python(declaration, cases, time_limit)

    def follow(self, envs: Array | slice, options: dict[str, Any] | None) -> None:
        """Apply the reset options to the parameters of these environments' next episodes."""
        if not _same_options(options, self._options):
            self._build(options)
        self.upcoming[envs] = self._by_kind[self._kind_of_env[envs]]

    def _build(self, options: dict[str, Any] | None) -> None:
        in_use = {*self.current["params"].tolist(), *self.upcoming["params"].tolist()}
        structs = [as_struct(with_options(params, options)) for params in self._distinct]
        for kind in set(map(type, structs)) - self._entries.keys():
            self._entries[kind] = compiled_entries(self._declaration, kind)
        addresses = {
            kind: [ENTRY.address_of(entries[role]) if role in entries else 0 for role in ROLES]
            for kind, entries in self._entries.items()
        }
        self._by_kind = np.array(
            [(address_of(struct), *addresses[type(struct)]) for struct in structs], PROGRAM
        )
        self._structs = {address: struct for address, struct in self._structs.items() if address in in_use}
        self._structs |= {address_of(struct): struct for struct in structs}
        self._options = copy.deepcopy(options)


def _same_options(first: dict[str, Any] | None, second: dict[str, Any] | None) -> bool:
    if not first or not second:
        return not first and not second
    return first.keys() == second.keys() and all(np.array_equal(first[name], second[name]) for name in first)
