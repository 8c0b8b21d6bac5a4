"""Policies as files, for clients that run them locally."""

import asyncio
import hashlib
from dataclasses import dataclass

from paceline import serialization
from paceline.errors import PacelineError
from paceline.exporting import to_onnx
from paceline.policy import Network, Policy
from paceline.policy.format import snapshot_entries
from paceline.serving.policies import ServedPolicies
from paceline.serving.protocol.refusals import RequestError

_WRITERS = {
    "safetensors": lambda network: serialization.encode(snapshot_entries(network.snapshot)),
    "onnx": lambda network: to_onnx(Policy(network)),
}


@dataclass(frozen=True)
class Download:
    network: Network
    content: bytes
    etag: str
    """A hash of the content, since a run resumed from an older checkpoint reuses version numbers."""


class Downloads:
    """Makes each file once per version, on first request, outside the event loop's thread."""

    def __init__(self, policies: ServedPolicies) -> None:
        self._policies = policies
        self._made: dict[tuple[str, str], Download] = {}
        self._making = {form: asyncio.Lock() for form in _WRITERS}

    async def get(self, agent: str | None, form: str) -> Download:
        if form not in _WRITERS:
            raise RequestError("invalid_value", f"format must be {' or '.join(_WRITERS)}.", "format")
        async with self._making[form]:
            name, network = self._policies.network_of(agent)
            if (name, form) not in self._made or self._made[name, form].network is not network:
                try:
                    content = await asyncio.to_thread(_WRITERS[form], network)
                except PacelineError as error:
                    raise RequestError("format_unavailable", str(error), "format") from None
                self._made[name, form] = Download(
                    network, content, f'"{hashlib.sha256(content).hexdigest()[:32]}"'
                )
            return self._made[name, form]
