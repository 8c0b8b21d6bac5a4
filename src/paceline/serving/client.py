"""The Python client. Until it is asked for a policy, it imports neither Numba nor a back end."""

import json
import secrets
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Self
from urllib.parse import urlencode

from paceline.config.values import checked, count, number
from paceline.errors import InputError
from paceline.serving.connection import Connection
from paceline.serving.refusals import RequestError
from paceline.serving.settings import find_token
from paceline.serving.wire import packed
from paceline.spaces import Layout

if TYPE_CHECKING:
    from paceline.experience.trajectory import Trajectory
    from paceline.policy.policy import Policy
    from paceline.serving.local import LocalEpisode

# The server has restarted, or has given the episode up.
_LOST = ("unknown_episode", "episode_expired")


class Client:
    """Talks to `paceline serve`. The token defaults to the environment variable PACELINE_TOKEN.

    One attempt waits `timeout` seconds for its reply. A request is tried again, and counts once, until
    `patience` seconds have passed, so that a restart of the server goes unnoticed. `ca_file` holds the
    certificates to trust.
    """

    def __init__(
        self,
        url: str = "http://127.0.0.1:8765",
        *,
        token: str | None = None,
        timeout: float = 40.0,
        patience: float = 120.0,
        ca_file: str | None = None,
    ) -> None:
        timeout, patience = (
            checked("timeout", number(positive=True), timeout),
            checked("patience", number(0), patience),
        )
        self._connection = Connection(url, find_token(token), timeout, patience, ca_file)
        self._seat = lru_cache(4096)(self._fetch_seat)
        self._policies: dict[str, tuple[str, Policy]] = {}

    def health(self) -> dict[str, Any]:
        return self._get("/v1/health")

    def episode(self, *, training: bool = True, keep_open: bool = False) -> "RemoteEpisode":
        """Open an episode in which the server acts."""
        episode = RemoteEpisode(self, {"training": training, "keep_open": keep_open})
        episode._open()
        return episode

    def local_episode(self, agent: str | None = None, *, upload_every: int = 256) -> "LocalEpisode":
        """An episode of one agent that acts here. Every so many steps it uploads, and fetches new weights."""
        from paceline.serving.local import LocalEpisode

        return LocalEpisode(self, agent, checked("upload_every", count(), upload_every))

    def steps(self, items: Iterable[Mapping[str, Any]]) -> list[dict[str, Any]]:
        """One tick of many episodes and agents: the items of POST /v1/steps, with episodes from `episode()`.

        Returns a reply for each. One that was refused has an `error` and a `code`; the others took effect.
        """
        items = list(items)
        if not all(isinstance(item.get("episode"), RemoteEpisode) for item in items):
            raise InputError("Each item needs an 'episode' that client.episode() returned.")
        bodies = [
            self._packed(item) | {"episode": item["episode"].id, "seq": item["episode"]._next_seq()}
            for item in items
        ]
        replies: list[dict[str, Any]] = self._connection.post("/v1/steps", bodies)
        while lost := [index for index, reply in enumerate(replies) if reply.get("code") in _LOST]:
            for episode in {items[index]["episode"] for index in lost}:
                episode._open()
            for index, reply in zip(
                lost, self._connection.post("/v1/steps", [bodies[each] for each in lost]), strict=True
            ):
                replies[index] = reply
        for item, reply in zip(items, replies, strict=True):
            if "action" in reply:
                reply["action"] = self._typed(reply["action"], item.get("agent"))
            item["episode"]._finished |= reply.get("finished", False)
        return replies

    def act(
        self,
        observation: Any,
        deterministic: bool = True,
        *,
        action_mask: Any = None,
        agent: str | None = None,
    ) -> Any:
        """The action for one observation, outside any episode."""
        body = {
            "observation": observation,
            "deterministic": deterministic,
            "action_mask": action_mask,
            "agent": agent,
        }
        reply = self._connection.post("/v1/act", self._packed(body))
        if "memory" in reply:
            raise InputError("This policy is recurrent. Step in client.episode(training=False) instead.")
        return self._typed(reply["action"], agent)

    def policy(self, agent: str | None = None) -> "Policy":
        """The present policy. Its weights are sent only if they have changed."""
        from paceline.serving.local import read_policy

        name, _ = self._seat(agent)
        etag, known = self._policies.get(name, ("", None))
        reply = self._connection.request("GET", _query("/v1/policy", agent), None, {"If-None-Match": etag})
        if reply.status != 304:
            self._policies[name] = reply.headers["ETag"], read_policy(reply.content, known)
        return self._policies[name][1]

    def upload(self, trajectory: "Trajectory") -> bool:
        """True if accepted, False if stale. The trajectory needs the version of the policy that acted."""
        from paceline.serving.local import upload_body

        _, layout = self._seat(trajectory.agent)
        return self._upload(upload_body(trajectory, layout))

    def close(self) -> None:
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _upload(self, body: dict[str, Any]) -> bool:
        return (
            self._connection.post("/v1/trajectories", body | {"id": secrets.token_hex(12)})["status"]
            == "accepted"
        )

    def _get(self, path: str, agent: str | None = None) -> Any:
        return self._connection.request("GET", _query(path, agent)).data()

    def _fetch_seat(self, agent: str | None) -> tuple[str, Layout]:
        """The name and the spaces of the agent's policy."""
        about = self._get("/v1/spaces", agent)
        return about["policy"], Layout.parse(json.dumps(about))

    def _packed(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        body, agent = dict(fields), fields.get("agent")
        if body.get("observation") is not None and isinstance(agent, str | None):
            with suppress(RequestError):  # An agent that is unknown or left out is for the request to judge.
                body["observation"] = packed(body["observation"], self._seat(agent)[1].observation.space)
        return body

    def _typed(self, action: Any, agent: str | None) -> Any:
        """As an environment takes it: arrays of the space's dtype, in tuples and dicts."""
        codec = self._seat(agent)[1].action
        if isinstance(action, int) and not codec.parts[0].is_box:
            return action
        return codec.unstack(codec.read_batch(codec.encode(action)[None]))[0]


class RemoteEpisode:
    """An episode in which the server acts. If the server loses it, the rest goes on as a new one."""

    def __init__(self, client: Client, options: dict[str, bool]) -> None:
        self.id = secrets.token_hex(12)
        self._client, self._options = client, options
        self._seq, self._finished = 0, False

    def step(self, observation: Any, reward: float = 0.0, **fields: Any) -> Any:
        """The action. `reward` was earned since the last call. `fields` are those of the step route."""
        return self._send(observation=observation, reward=float(reward), **fields)["action"]

    def reward(self, reward: float, *, agent: str | None = None) -> None:
        """Add to the reward of the agent's latest decision."""
        self._send(reward=float(reward), agent=agent)

    def end(
        self, observation: Any = None, reward: float = 0.0, *, terminated: bool, **fields: Any
    ) -> dict[str, Any]:
        """End the episode, or the part of one `agent`. Returns the `return` and the `length`."""
        flags = {"terminated": bool(terminated), "truncated": True}
        return self._send(observation=observation, reward=float(reward), **flags, **fields)

    def _send(self, **fields: Any) -> dict[str, Any]:
        (reply,) = self._client.steps([fields | {"episode": self}])
        if "code" in reply:
            raise RequestError.from_data(reply)
        return reply

    def _next_seq(self) -> int:
        self._seq += 1
        return self._seq

    def _open(self) -> None:
        if self._finished:
            raise RequestError("episode_finished", f"The episode {self.id!r} has finished.", "episode")
        try:
            self._client._connection.post("/v1/episodes", self._options | {"id": self.id})
        except RequestError as error:
            if error.code != "episode_exists":  # Nobody else has this id, so an earlier attempt got through.
                raise


def _query(path: str, agent: str | None) -> str:
    return path if agent is None else f"{path}?{urlencode({'agent': agent})}"
