"""The request and reply types. They validate requests, and the OpenAPI description is made from them."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

# Larger rewards would overflow float32 once they are summed and squared.
LARGEST_REWARD = 1e15

Name = Annotated[str, Meta(min_length=1, max_length=128)]
# Lua and GDScript write every number as a float, so a whole one may come as 3.0.
Whole = Annotated[float, Meta(ge=0, le=2**53, multiple_of=1)]
Id = Annotated[str, Meta(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.:-]*$(?!\n)", max_length=128)] | Whole
Reward = Annotated[float, Meta(ge=-LARGEST_REWARD, le=LARGEST_REWARD)]
LogProb = Annotated[float, Meta(ge=-1e9, le=1e9)]
Info = Annotated[
    dict[Name, Reward | bool],
    Meta(max_length=64, description="Numbers for log_info, and `cost` for cost_limit."),
]
Temperature = Annotated[float, Meta(ge=0, le=1e6, description="It overrides `deterministic`.")]
Memory = list[Annotated[float, Meta(ge=-1e9, le=1e9)]]
_VALUE = (
    "A value of the space: numbers in lists and objects. A Sequence is a list of up to max_entities values."
)
Value = Annotated[Any, Meta(description=_VALUE)]

_ID = "a whole number, or up to 128 letters, digits and _.:- that start with a letter or digit"
_WHOLE = "a whole number from 0 on"
WANTED = {"id": _ID, "episode": _ID, "seq": _WHOLE, "version": _WHOLE, "earlier_steps": _WHOLE}
WANTED |= {"reward": f"a number within ±{LARGEST_REWARD:g}", "log_prob": "a finite number"}
"""What a field must hold, for the errors in which msgspec's own wording would confuse."""


def id_text(value: str | float) -> str:
    return value if isinstance(value, str) else str(int(value))


class Message(Struct, forbid_unknown_fields=True):
    """A misspelt field is refused: ignoring `rewards` would train on zeros."""


class Open(Message):
    """With `training` false it counts as evaluation. With `keep_open` it stays open without agents."""

    id: Id | None = None
    training: bool = True
    keep_open: bool = False


class Step(Message):
    """`reward` is what was earned since the last call. `action` is one that the simulator chose itself."""

    observation: Value
    reward: Reward = 0.0
    action_mask: Value = None
    agent: Name | None = None
    state: Value = None
    deterministic: bool | None = None
    temperature: Temperature | None = None
    action: Value = None
    log_prob: LogProb | None = None
    seq: Whole | None = None
    info: Info | None = None


class Payment(Message):
    """A reward between steps. It is credited to the agent's latest action."""

    reward: Reward
    agent: Name | None = None
    seq: Whole | None = None
    info: Info | None = None


class End(Message):
    """Ends the agent if one is named, else the episode. Unless it `terminated`, it was truncated."""

    observation: Value = None
    reward: Reward = 0.0
    terminated: bool = False
    truncated: bool = False
    agent: Name | None = None
    state: Value = None
    seq: Whole | None = None
    info: Info | None = None


class Item(Step, kw_only=True):
    """An end if `terminated` or `truncated`, else a step if it has an observation, else a reward."""

    episode: Id
    observation: Value = None
    terminated: bool = False
    truncated: bool = False


class Act(Message):
    """One `observation`, or a batch of `observations` with the plural fields. `memory` defaults to zeros."""

    observation: Value = None
    action_mask: Value = None
    memory: Memory | None = None
    observations: Annotated[list[Value], Meta(min_length=1)] | None = None
    action_masks: list[Value] | None = None
    memories: list[Memory | None] | None = None
    agent: Name | None = None
    deterministic: bool | None = None
    temperature: Temperature | None = None


class Upload(Message):
    """One agent's steps under one version of its policy, with an entry per step in each list."""

    version: Whole
    observations: list[Value]
    actions: list[Value]
    log_probs: list[LogProb]
    rewards: Annotated[list[Reward], Meta(min_length=1)]
    ending: Literal["terminated", "truncated", "cut"]
    final_observation: Value = None
    action_masks: list[Value] | None = None
    agent: Name | None = None
    states: list[Value] | None = None
    memory: Memory | None = None
    trainable: list[bool] | None = None
    costs: list[Reward] | None = None
    earlier_return: Reward = 0.0
    earlier_cost: Reward = 0.0
    earlier_steps: Whole = 0
    id: Id | None = None


class Envelope(Message):
    """A request over the WebSocket."""

    op: str
    episode: Id | None = None
    body: Any = None


class Opened(Struct):
    episode: str


class Seats(Struct):
    """The agents whose steps in the episode are trained on. In self-play, an opponent plays the others."""

    learner: list[str]


class Acted(Struct):
    action: Value
    version: int


class Noted(Struct):
    version: int


class Ended(Struct):
    """The return is the named agent's, else the mean over the agents. `finished` is about the episode."""

    episode_return: float = field(name="return")
    length: int
    finished: bool


class Actions(Struct, omit_defaults=True):
    version: int
    action: Value = None
    memory: list[float] | None = None
    actions: list[Value] | None = None
    memories: list[list[float]] | None = None


class UploadReceipt(Struct):
    """An accepted trajectory is in the next update. `version` is the one to act with now."""

    status: Literal["accepted", "stale"]
    version: int


class Health(Struct):
    state: Literal["training", "serving"]
    version: int
    open_episodes: int
    limits: dict[str, float]


class AgentSpaces(Struct, omit_defaults=True):
    """As in the spaces file, without the dropped keys. Each Sequence gives its `max_entities`."""

    policy: str
    observation: dict[str, Any]
    action: dict[str, Any]
    memory_size: int
    critic: dict[str, Any] | None = None
    """With `critic_keys`: those `keys`, and the `observation` with them, which training episodes send."""


class Error(Struct):
    error: str
    code: str
    field: str | None
    status: int
