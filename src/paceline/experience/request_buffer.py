"""The arrays that pass between the recorder and one policy."""

from typing import Any

import numpy as np

from paceline.errors import InputError
from paceline.experience.exchange import Request
from paceline.experience.storage import PolicySpec
from paceline.spaces import Array, Codec


class RequestBuffer:
    """One policy's request arrays, and a view of the part that is filled."""

    def __init__(self, spec: PolicySpec, capacity: int, deterministic: bool) -> None:
        self.slots = np.zeros(capacity, np.int64)
        self.whole = Request(
            observations=np.zeros((capacity, spec.layout.observation.width), np.float32),
            masks=np.zeros((capacity, spec.layout.action.logits), bool),
            memory=np.zeros((capacity, 0), np.float32),
            keys=np.zeros(capacity, np.uint64),
            deterministic=np.full(capacity, deterministic),
            identities=np.zeros(capacity, np.int64),
        )
        self.narrow(0)

    def narrow(self, count: int) -> None:
        self.count = count
        columns = (getattr(self.whole, name)[:count] for name in Request.__slots__)
        self.filled = self.slots[:count], Request(*columns)


def response_column(values: Any, shape: tuple[int, ...], spec: PolicySpec, name: str) -> Array:
    """One field of a policy's response as a float32 array of this shape, or InputError."""
    if type(values) is not np.ndarray or values.dtype != np.float32:
        values = Codec.as_numbers(values, f"The {name} from the policy {spec.name!r}")
    array = np.ascontiguousarray(values, np.float32)
    if array.shape == shape:
        return array
    if array.shape[:1] == shape[:1] and array.size == np.prod(shape):
        return array.reshape(shape)
    raise InputError(
        f"The policy {spec.name!r} returned {name} of the shape {array.shape}, but {shape} is needed."
    )
