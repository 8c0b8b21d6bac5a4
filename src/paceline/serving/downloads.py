"""Policies as files, for clients that act for themselves."""

import asyncio
import hashlib
from dataclasses import dataclass

from paceline.errors import PacelineError
from paceline.policy.architecture import SCALINGS
from paceline.policy.policy import Policy
from paceline.runs import checkpoint
from paceline.runs.export import to_onnx
from paceline.serving.policies import ServedPolicies
from paceline.serving.refusals import RequestError


def _to_safetensors(policy: Policy) -> bytes:
    """In format 1 wherever that can hold the policy, so that clients of the first release go on working."""
    data = policy.snapshot._to_data()
    return checkpoint.encode(data if data["architecture"].keys() & SCALINGS else data | {"format": 1})


_WRITERS = {"safetensors": _to_safetensors, "onnx": to_onnx}


@dataclass(frozen=True)
class Download:
    policy: Policy
    content: bytes
    etag: str
    """Of the content: a run that is resumed from an older checkpoint uses its versions again."""


class Downloads:
    """Each file is made once a version, when it is first asked for, beside the event loop."""

    def __init__(self, policies: ServedPolicies) -> None:
        self._policies = policies
        self._made: dict[tuple[str, str], Download] = {}
        self._making = {form: asyncio.Lock() for form in _WRITERS}

    async def get(self, agent: str | None, form: str) -> Download:
        if form not in _WRITERS:
            raise RequestError("invalid_value", f"format must be {' or '.join(_WRITERS)}.", "format")
        async with self._making[form]:
            name, policy = self._policies.policy_of(agent)
            if (name, form) not in self._made or self._made[name, form].policy is not policy:
                try:
                    content = await asyncio.to_thread(_WRITERS[form], policy)
                except PacelineError as error:
                    raise RequestError("format_unavailable", str(error), "format") from None
                self._made[name, form] = Download(
                    policy, content, f'"{hashlib.sha256(content).hexdigest()[:32]}"'
                )
            return self._made[name, form]
