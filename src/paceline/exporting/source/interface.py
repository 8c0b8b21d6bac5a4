"""Where each number lies in the flat arrays of an exported function, and the comment that says so."""

import math
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from paceline.errors import InputError
from paceline.exporting.graph import Ports
from paceline.exporting.source.code import quoted
from paceline.exporting.source.operators import Stored
from paceline.policy import Snapshot
from paceline.spaces import MASK_KEY, ActionCodec, Array, Part, field_name, leaves


@dataclass(frozen=True)
class Field:
    """A part of the observation or the action. Of stacked frames, the caller gives only the newest."""

    port: str
    part: Part
    first: int
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Choices:
    """Neighbouring entries of the action that have equally many `choices`, and the first choice of each."""

    first_column: int
    first_logit: int
    choices: int
    starts: Array

    @property
    def columns(self) -> int:
        return len(self.starts)

    def view(self, array: str, first: int = 0) -> Stored:
        """This group's view [columns, choices] of the logits or the mask, which begin at `first`."""
        return Stored.of(array, (self.columns, self.choices), first + self.first_logit)


class Interface:
    """The layout of an exported function's arrays. Parts follow the space's order, each row-major.

    `observation` ends with the agent's index if the actor sees identities. `memory` is the recurrent state,
    and with stacked frames then a flag that is 1 after the first call, and each field's frames.
    """

    def __init__(self, snapshot: Snapshot) -> None:
        architecture = snapshot.architecture
        self.ports = Ports.of(snapshot, critic=False)
        self.layout = architecture.layout
        self.frames = architecture.frame_stack
        self.agents = architecture.roster if "agent_index" in self.ports.extras else ()
        self.needs_mask = MASK_KEY in self.ports.extras
        paths = [path for path, _ in leaves(self.layout.observation.space, "observation")]
        in_order = sorted(self.ports.observations.items(), key=lambda item: paths.index(item[1].path))
        self.observations = _fields(dict(in_order), self.frames)
        self.actions = _fields(self.ports.actions, 1)
        self.choices = _choices(self.layout.action)
        self.frame_size = sum(field.size for field in self.observations)
        self.state_size = architecture.memory_size
        self.sizes = {
            "observation": self.frame_size + (1 if self.agents else 0),
            "mask": self.layout.action.logits,
            "memory": self.state_size + (1 + self.frames * self.frame_size if self.frames > 1 else 0),
            "action": self.layout.action.width,
        }

    def describe(self, null: str) -> list[str]:
        """The lines of the comment. `null` is the language's word for a missing argument."""
        lines = [f"observation: {_numbers(self.sizes['observation'])}, raw, as the environment gives them"]
        codec = self.layout.observation
        for field in self.observations:
            lines += _describe(field, codec.starts, codec.categories)
        if self.agents:
            lines.append(f"  [{self.frame_size}] the agent:")
            lines += [f"    {index} for {quoted(agent)}" for index, agent in enumerate(self.agents)]
        lines += self._describe_mask(null)
        if size := self.sizes["memory"]:
            kept = ["the recurrent state"] if self.state_size else []
            kept += [f"the last {self.frames} observations"] if self.frames > 1 else []
            lines.append(f"memory: {_numbers(size)} for each agent, which hold {' and '.join(kept)}")
            lines.append("  Each call updates them. Set them to 0 at the start of every episode.")
        else:
            lines.append(f"memory: not used, so pass {null}")
        lines.append(f"action: {_numbers(self.sizes['action'])}, in the environment's units and bounds")
        for field in self.actions:
            lines += _describe(field, self.layout.action.starts, self.layout.action.categories)
        return lines

    def _describe_mask(self, null: str) -> list[str]:
        if not self.sizes["mask"]:
            return [f"mask: not used, so pass {null}"]
        need = "The policy was trained with it." if self.needs_mask else f"With {null}, all are legal."
        lines = [f"mask: one entry for each choice, true or 1 if it is legal. {need}"]
        first = 0
        for field in self.actions:
            if choices := int(self.layout.action.categories[field.part.columns].sum()):
                lines.append(
                    f"  {_span(first, choices)} the choices of action{_span(field.first, field.size)}"
                )
                first += choices
        return lines


def _fields(parts: dict[str, Part], frames: int) -> list[Field]:
    fields = []
    first = 0
    for port, part in parts.items():
        if frames > 1 and part.shape[:1] != (frames,):
            raise InputError(
                f"The policy has frame_stack {frames}, but {field_name('observation', part.path)} has the "
                f"shape {part.shape}, with no axis for the frames. Export it as ONNX."
            )
        fields.append(Field(port, part, first, part.shape[1:] if frames > 1 else part.shape))
        first += fields[-1].size
    return fields


def _choices(codec: ActionCodec) -> list[Choices]:
    groups = []
    column = 0
    logit = 0
    for choices, run in groupby(codec.categories.tolist()):
        count = len(list(run))
        if choices:
            groups.append(Choices(column, logit, choices, codec.starts[column : column + count]))
        column = column + count
        logit = logit + count * choices
    return groups


def _describe(field: Field, starts: Array, categories: Array) -> list[str]:
    part = field.part
    name = ".".join(quoted(key) if isinstance(key, str) else str(key) for key in part.path)
    label = f"{name}: " if name else ""
    if part.capacity:
        flags = _span(field.first, part.capacity)
        entities = field.size - part.capacity
        return [
            f"  {flags} {label}1 for each entity that is there, else 0",
            f"  {_span(field.first + part.capacity, entities)} {label}{part.capacity} entities of the shape "
            f"{list(part.entity_shape)}, with zeros for those that are not there",
        ]
    if part.is_box:
        kind = "real" if part.space.dtype.kind == "f" else "whole"
        low, high = part.space.low.ravel(), part.space.high.ravel()
    else:
        kind = "a choice" if field.size == 1 else "choices"
        low = starts[part.columns]
        high = low + categories[part.columns] - 1
    shape = f", shape {list(field.shape)}, row by row" if len(field.shape) > 1 else ""
    limits = f"from {_limit(low[: field.size])} to {_limit(high[: field.size])}"
    names = [
        f"    [{index}] {quoted(name)}" for index, name in enumerate(part.names[-field.size :], field.first)
    ]
    return [f"  {_span(field.first, field.size)} {label}{kind}, {limits}{shape}", *names]


def _limit(values: Array) -> str:
    texts = [f"{value:.8g}" if values.dtype.kind != "f" else f"{value:g}" for value in values.tolist()]
    if np.all(values == values[0]):
        return texts[0]
    return f"[{', '.join(texts if len(texts) <= 8 else [*texts[:8], '...'])}]"


def _span(first: int, count: int) -> str:
    return f"[{first}]" if count == 1 else f"[{first}..{first + count - 1}]"


def _numbers(count: int) -> str:
    return "1 number" if count == 1 else f"{count} numbers"
