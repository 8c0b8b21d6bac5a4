"""The Python client. Until it is asked for a policy, it imports neither Numba nor a backend."""

import http.client
import itertools
import json
import random
import secrets
import ssl
import threading
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import urlencode, urlsplit

from paceline.closing import Closeable
from paceline.config.values import SWITCH, checked, count, number
from paceline.errors import InputError, PacelineError, WaitTimeoutError, logger
from paceline.serving import protocol
from paceline.serving.protocol import RETRY_STATUSES, RequestError, packed
from paceline.serving.settings import find_token, is_loopback
from paceline.spaces import Layout

if TYPE_CHECKING:
    from paceline.policy import Policy
    from paceline.rollout.trajectory import Trajectory
    from paceline.serving.client.local import LocalEpisode

# The error codes that say that the server has restarted, or that the episode has expired.
_LOST = ("unknown_episode", "episode_expired")

_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 1.0
# A proxy gives the last two while the server behind it restarts.
_TRANSIENT_STATUSES = (*RETRY_STATUSES, 502, 504)
_DEEPEST_REPLY = 200


class Client(Closeable):
    """A client of `paceline serve` or `Server`. Needs the `serve` extra.

    A request that fails in transit is retried and counts once, so a restart of the server goes unnoticed.
    One that the server refuses raises an InputError with the protocol's `code` and `field`.

    Args:
        url: The server's address.
        token: The bearer token. Default: the environment variable PACELINE_TOKEN.
        timeout: Seconds that one attempt waits for its reply.
        patience: Seconds for which a request is retried, before WaitTimeoutError is raised.
        ca_file: A PEM file of the certificates to trust for https. Default: the system's.
        trusted_network: The network is private, so the token may go to another machine without https.

    Raises:
        InputError: An argument is invalid, or the token would leave this machine as plain text.
    """

    def __init__(
        self,
        url: str = "http://127.0.0.1:8765",
        *,
        token: str | None = None,
        timeout: float = 40.0,
        patience: float = 120.0,
        ca_file: str | None = None,
        trusted_network: bool = False,
    ) -> None:
        timeout = checked("timeout", number(positive=True), timeout)
        patience = checked("patience", number(0), patience)
        trusted_network = checked("trusted_network", SWITCH, trusted_network)
        self._connection = _RetryingConnection(
            url, find_token(token), timeout, patience, ca_file, trusted_network
        )
        self._policy_info = lru_cache(4096)(self._fetch_policy_info)
        self._policies: dict[str, tuple[str, Policy]] = {}

    def health(self) -> dict[str, Any]:
        """Return the server's `state` ("training" or "serving"), `version`, `open_episodes` and `limits`."""
        return self._connection.request("GET", "/v1/health").data()

    def episode(self, *, training: bool = True, keep_open: bool = False) -> "RemoteEpisode":
        """Open an episode in which the server chooses the actions.

        Args:
            training: Train on the episode. If False it counts as evaluation, and the policy
                acts in its own way, which is usually deterministic.
            keep_open: Keep the episode open after its last agent has ended, so that others can join.
        """
        return RemoteEpisode(self, {"training": training, "keep_open": keep_open})

    def local_episode(self, agent: str | None = None, *, upload_every: int = 256) -> "LocalEpisode":
        """Start one agent's episode, in which the policy runs in this process.

        Args:
            agent: The agent's name, if there are several.
            upload_every: Steps between uploads, after each of which the newest weights are fetched. Large
                observations are uploaded sooner.
        """
        from paceline.serving.client.local import LocalEpisode

        return LocalEpisode(
            lambda: self.policy(agent), self._upload, agent, checked("upload_every", count(), upload_every)
        )

    def steps(self, items: Iterable[Mapping[str, Any]]) -> list[dict[str, Any]]:
        """Step many episodes and agents in one request.

        Args:
            items: The items of POST /v1/steps. Each one's `episode` is an object that `episode()` returned.

        Returns:
            One reply per item. That of a refused item has an `error` and a `code`; the others took effect.
        """
        items = list(items)
        if not all(isinstance(item.get("episode"), RemoteEpisode) for item in items):
            raise InputError("Each item needs an 'episode' that client.episode() returned.")
        bodies = [
            self._packed(item, item["episode"]._options["training"])
            | {"episode": item["episode"].id, "seq": next(item["episode"]._seq)}
            for item in items
        ]
        replies: list[dict[str, Any]] = self._connection.post("/v1/steps", bodies)
        while lost := [index for index, reply in enumerate(replies) if reply.get("code") in _LOST]:
            for episode in {items[index]["episode"] for index in lost}:
                episode._open()
            retried = self._connection.post("/v1/steps", [bodies[index] for index in lost])
            for index, reply in zip(lost, retried, strict=True):
                replies[index] = reply
        for item, reply in zip(items, replies, strict=True):
            if "action" in reply:
                reply["action"] = self._typed(reply["action"], item.get("agent"))
            item["episode"]._finished |= reply.get("finished", False)
        return replies

    def act(
        self,
        observation: Any,
        deterministic: bool | None = None,
        *,
        action_mask: Any = None,
        agent: str | None = None,
    ) -> Any:
        """Return the server's action for one observation, outside any episode. Nothing is recorded.

        Args:
            observation: The observation. With `frame_stack`, the whole stack, oldest first.
            deterministic: Take the most likely action instead of sampling. Default: the policy's own way.
            action_mask: True or 1 for each legal choice.
            agent: The agent's name, if there are several.

        Raises:
            InputError: The policy is recurrent. Use `episode(training=False)` instead.
        """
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
        """Return the server's current policy. Its weights are downloaded only if they have changed.

        Args:
            agent: The agent whose policy to return, if there are several.
        """
        from paceline.serving.client.local import read_policy

        name, _ = self._policy_info(agent)
        etag, known = self._policies.get(name, ("", None))
        reply = self._connection.request("GET", _query("/v1/policy", agent), None, {"If-None-Match": etag})
        if reply.status != 304:
            self._policies[name] = reply.headers["ETag"], read_policy(reply.content, known)
        return self._policies[name][1]

    def upload(self, trajectory: "Trajectory") -> bool:
        """Upload a trajectory for training.

        Args:
            trajectory: One agent's transitions, with the `log_probs` and `version` of the policy that acted.

        Returns:
            True if it was accepted, False if its version lags by more than `max_lag`.
        """
        from paceline.serving.client.local import upload_body

        _, layout = self._policy_info(trajectory.agent)
        return self._upload(upload_body(trajectory, layout))

    def close(self) -> None:
        """Close the connection."""
        self._connection.close()

    def _upload(self, body: dict[str, Any]) -> bool:
        receipt = self._connection.post("/v1/trajectories", body | {"id": secrets.token_hex(12)})
        return receipt["status"] == "accepted"

    def _fetch_policy_info(self, agent: str | None) -> tuple[str, Layout]:
        """Ask the server for the name and the spaces of the agent's policy."""
        about = self._connection.request("GET", _query("/v1/spaces", agent)).data()
        return about["policy"], Layout.parse(json.dumps(about))

    def _packed(self, fields: Mapping[str, Any], training: bool = False) -> dict[str, Any]:
        """Return the fields as they are sent. An observation keeps the critic's keys only in `training`."""
        body = dict(fields)
        agent = fields.get("agent")
        if body.get("observation") is not None and isinstance(agent, str | None):
            with suppress(RequestError):  # The request itself will report an unknown or missing agent.
                _, layout = self._policy_info(agent)
                codec = layout.critic if training and layout.critic else layout.observation
                body["observation"] = packed(body["observation"], codec.space)
        return body

    def _typed(self, action: Any, agent: str | None) -> Any:
        """Convert an action to what an environment takes: arrays of its dtype, in tuples and dicts."""
        codec = self._policy_info(agent)[1].action
        if isinstance(action, int) and not codec.parts[0].is_box:
            return action
        return codec.unstack(codec.read_batch(codec.encode(action)[None]))[0]


class RemoteEpisode:
    """An episode in which the server chooses the actions. `Client.episode` returns it.

    If the server loses it, by a restart or a timeout, the rest is played as a new episode.
    """

    def __init__(self, client: Client, options: dict[str, bool]) -> None:
        self.id = secrets.token_hex(12)
        """The episode's id on the server."""
        self._client = client
        self._options = options
        self._seq = itertools.count(1)
        self._finished = False
        self._open()

    def step(self, observation: Any, reward: float = 0.0, **fields: Any) -> Any:
        """Report an observation and return the server's action.

        Args:
            observation: The current observation. With `frame_stack`, only the newest frame.
            reward: The reward earned since the last call.
            **fields: The step route's other fields: `agent`, `action_mask`, `state`, `deterministic`,
                `temperature`, `action`, `log_prob` and `info`.
        """
        return self._send(observation=observation, reward=float(reward), **fields)["action"]

    def reward(self, reward: float, *, agent: str | None = None) -> None:
        """Report a reward between steps.

        Args:
            reward: Added to the reward of the agent's latest action.
            agent: The agent's name, if there are several.
        """
        self._send(reward=float(reward), agent=agent)

    def end(
        self, observation: Any = None, reward: float = 0.0, *, terminated: bool, **fields: Any
    ) -> dict[str, Any]:
        """End the episode, or one agent's part in it.

        Args:
            observation: The final observation, to bootstrap from on truncation. Default: the last step's.
            reward: The reward earned since the last call.
            terminated: True if the episode terminated, False if it was truncated.
            **fields: `agent`, to end only that agent, and `state`, the final global state for MAPPO.

        Returns:
            A dict with the `return` (the agent's, else the mean over agents), the episode's `length`, and
            whether the episode has `finished`.
        """
        flags = {"terminated": bool(terminated), "truncated": True}
        return self._send(observation=observation, reward=float(reward), **flags, **fields)

    def learner_seats(self) -> list[str]:
        """Return the agents whose steps in this episode are trained on. In self-play they vary."""
        return self._client._connection.request("GET", f"/v1/episodes/{self.id}/seats").data()["learner"]

    def _send(self, **fields: Any) -> dict[str, Any]:
        (reply,) = self._client.steps([fields | {"episode": self}])
        if "code" in reply:
            raise RequestError.from_data(reply)
        return reply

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


class _HttpReply(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    content: bytes

    def data(self) -> Any:
        if self.headers.get_content_type() != protocol.MSGPACK:
            raise PacelineError(
                f"The reply is not from a Paceline server: {self.status} {self.content[:100]!r}"
            )
        return protocol.decode(self.content, True, _DEEPEST_REPLY)


class _RetryingConnection:
    """One kept-alive HTTP connection that retries, so callers must make their requests idempotent.

    Threads can share it, one request at a time.
    """

    def __init__(
        self,
        url: str,
        token: str | None,
        timeout: float,
        patience: float,
        ca_file: str | None,
        trusted_network: bool,
    ) -> None:
        self._url = url
        self._patience = patience
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            if parts.scheme not in ("http", "https") or not parts.hostname:
                raise ValueError("it must be like http://127.0.0.1:8765")
            if parts.scheme == "http":
                if token and not trusted_network and not is_loopback(parts.hostname):
                    raise InputError(
                        f"The token would cross the network to {parts.hostname} as plain text. Use https, or "
                        "on a private network give trusted_network=True."
                    )
                if ca_file:
                    logger.warning(f"ca_file has no effect, since {url} is not https.")
                self._http = http.client.HTTPConnection(parts.hostname, parts.port, timeout)
            else:
                self._http = http.client.HTTPSConnection(
                    parts.hostname, parts.port, timeout=timeout, context=_tls_context(ca_file)
                )
        except InputError:
            raise
        except (ValueError, OSError, http.client.InvalidURL) as error:
            raise InputError(f"Cannot use the url {url!r}: {error}.") from None
        self._prefix = parts.path.rstrip("/")
        authorization = {"Authorization": f"Bearer {token}"} if token else {}
        self._headers = {"Content-Type": protocol.MSGPACK} | authorization
        self._lock = threading.Lock()

    def post(self, path: str, body: Any) -> Any:
        try:
            content = protocol.encode(body, True)
        except (TypeError, OverflowError) as error:
            raise InputError(f"The request cannot be sent: {error}.") from None
        return self.request("POST", path, content).data()

    def request(
        self, method: str, path: str, body: bytes | None = None, headers: Mapping[str, str] = {}
    ) -> _HttpReply:
        """Send a request and return its reply, retrying for up to `patience` seconds.

        Raises RequestError if the server refuses it, and WaitTimeoutError if no attempt gets through.
        """
        deadline = time.monotonic() + self._patience
        pause = _FIRST_PAUSE
        while True:
            try:
                reply = self._exchange(method, path, body, {**self._headers, **headers})
            except ssl.SSLCertVerificationError as error:
                raise InputError(
                    f"The certificate of {self._url} is not trusted: {error.verify_message}."
                ) from None
            except (OSError, http.client.HTTPException) as error:
                problem = repr(error)
                wait = pause * random.uniform(0.5, 1)
            else:
                if reply.status < 400:
                    return reply
                if reply.status not in _TRANSIENT_STATUSES:
                    raise RequestError.from_data(reply.data())
                asked = reply.headers.get("Retry-After", "")
                problem = f"status {reply.status}"
                wait = int(asked) if asked.isdecimal() else pause
            if time.monotonic() + wait > deadline:
                raise WaitTimeoutError(
                    f"{self._url} did not take the request in {self._patience:g} s: {problem}."
                )
            time.sleep(wait)
            pause = min(2 * pause, _LONGEST_PAUSE)

    def close(self) -> None:
        with self._lock:
            self._http.close()

    def _exchange(self, method: str, path: str, body: bytes | None, headers: Mapping[str, str]) -> _HttpReply:
        with self._lock:
            try:
                self._http.request(method, self._prefix + path, body, headers)
                response = self._http.getresponse()
                return _HttpReply(response.status, response.headers, response.read())
            except BaseException:
                self._http.close()  # Else a late reply would be taken for that of the next request.
                raise


def _tls_context(ca_file: str | None) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=ca_file)
    except OSError as error:
        raise InputError(
            f"Cannot load PEM certificates from the ca_file {ca_file}: {error.strerror}."
        ) from None
