"""One kept-alive HTTP connection that retries."""

import http.client
import random
import ssl
import threading
import time
from collections.abc import Mapping
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from paceline.errors import InputError, PacelineError, WaitTimeoutError, logger
from paceline.serving.protocol import wire
from paceline.serving.protocol.refusals import RETRY_STATUSES, RequestError
from paceline.serving.settings import is_loopback

_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 1.0
# A proxy gives the last two while the server behind it restarts.
_TRANSIENT_STATUSES = (*RETRY_STATUSES, 502, 504)
_DEEPEST_REPLY = 200


class Reply(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    content: bytes

    def data(self) -> Any:
        if self.headers.get_content_type() != wire.MSGPACK:
            raise PacelineError(
                f"The reply is not from a Paceline server: {self.status} {self.content[:100]!r}"
            )
        return wire.decode(self.content, True, _DEEPEST_REPLY)


class Connection:
    """Threads can share it, one request at a time. Callers must make their requests idempotent."""

    def __init__(
        self,
        url: str,
        token: str | None,
        timeout: float,
        patience: float,
        ca_file: str | None,
        trusted_network: bool,
    ) -> None:
        self._url, self._patience = url, patience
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
        self._headers = {"Content-Type": wire.MSGPACK} | authorization
        self._lock = threading.Lock()

    def post(self, path: str, body: Any) -> Any:
        try:
            content = wire.encode(body, True)
        except (TypeError, OverflowError) as error:
            raise InputError(f"The request cannot be sent: {error}.") from None
        return self.request("POST", path, content).data()

    def request(
        self, method: str, path: str, body: bytes | None = None, headers: Mapping[str, str] = {}
    ) -> Reply:
        """Raises RequestError for a refusal, and WaitTimeoutError after trying for `patience` seconds."""
        deadline, pause = time.monotonic() + self._patience, _FIRST_PAUSE
        while True:
            try:
                reply = self._exchange(method, path, body, {**self._headers, **headers})
            except ssl.SSLCertVerificationError as error:
                raise InputError(
                    f"The certificate of {self._url} is not trusted: {error.verify_message}."
                ) from None
            except (OSError, http.client.HTTPException) as error:
                problem, wait = repr(error), pause * random.uniform(0.5, 1)
            else:
                if reply.status < 400:
                    return reply
                if reply.status not in _TRANSIENT_STATUSES:
                    raise RequestError.from_data(reply.data())
                asked = reply.headers.get("Retry-After", "")
                problem, wait = f"status {reply.status}", int(asked) if asked.isdecimal() else pause
            if time.monotonic() + wait > deadline:
                raise WaitTimeoutError(
                    f"{self._url} did not take the request in {self._patience:g} s: {problem}."
                )
            time.sleep(wait)
            pause = min(2 * pause, _LONGEST_PAUSE)

    def close(self) -> None:
        with self._lock:
            self._http.close()

    def _exchange(self, method: str, path: str, body: bytes | None, headers: Mapping[str, str]) -> Reply:
        with self._lock:
            try:
                self._http.request(method, self._prefix + path, body, headers)
                response = self._http.getresponse()
                return Reply(response.status, response.headers, response.read())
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
