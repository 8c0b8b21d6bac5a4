"""The protocol's errors. Their codes are public, and never change."""

from collections.abc import Callable
from typing import Any, TypeVar

from paceline.errors import InputError

Result = TypeVar("Result")

STATUSES = {
    "malformed": 400,
    "too_deep": 400,
    "missing_field": 400,
    "unknown_field": 400,
    "invalid_value": 400,
    "unknown_agent": 400,
    "unknown_version": 400,
    "unauthorized": 401,
    "forbidden_origin": 403,
    "forbidden_host": 403,
    "unknown_route": 404,
    "unknown_episode": 404,
    "wrong_method": 405,
    "format_unavailable": 406,
    "slow_body": 408,
    "episode_exists": 409,
    "episode_finished": 409,
    "episode_too_long": 409,
    "too_many_agents": 409,
    "duplicate_agent": 409,
    "out_of_order": 409,
    "not_training": 409,
    "episode_expired": 410,
    "body_too_large": 413,
    "too_many_items": 413,
    "too_many_episodes": 429,
    "learner_behind": 429,
    "internal": 500,
    "shutting_down": 503,
}
RETRY_STATUSES = (429, 503)
RETRY_SECONDS = 1
_LONGEST_MESSAGE = 400


class RequestError(InputError):
    """The server refused a request, and changed nothing. `code` says why, and `field` where."""

    def __init__(self, code: str, message: str, field: str | None = None) -> None:
        super().__init__(message[:_LONGEST_MESSAGE])
        self.code, self.field = code, field and field[:_LONGEST_MESSAGE]
        self.status = STATUSES.get(code, 400)

    def __reduce__(self) -> Any:
        return RequestError, (self.code, str(self), self.field)

    def to_data(self) -> dict[str, Any]:
        return {"error": str(self), "code": self.code, "field": self.field, "status": self.status}

    @staticmethod
    def from_data(data: dict[str, Any]) -> "RequestError":
        return RequestError(data["code"], data["error"], data["field"])


def in_field(field: str, check: Callable[..., Result], *arguments: Any) -> Result:
    """Call `check`, and turn an InputError into a RequestError that names the field."""
    try:
        return check(*arguments)
    except InputError as error:
        raise RequestError("invalid_value", str(error), field) from None
