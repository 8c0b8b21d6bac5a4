"""The operations that both HTTP and the WebSocket offer."""

from typing import Any, NamedTuple

from paceline.serving.protocol import messages as m


class Operation(NamedTuple):
    """Its key is the WebSocket's `op`, and the name of the service's method."""

    method: str
    path: str
    summary: str
    body: Any
    reply: Any

    @property
    def names_episode(self) -> bool:
        return "{id}" in self.path


_episode = "/v1/episodes/{id}"

OPERATIONS = {
    "open": Operation("POST", "/v1/episodes", "Open an episode.", m.Open, m.Opened),
    "step": Operation(
        "POST", f"{_episode}/step", "Report an observation, and get an action.", m.Step, m.Acted
    ),
    "reward": Operation("POST", f"{_episode}/reward", "Report a reward between steps.", m.Payment, m.Noted),
    "end": Operation("POST", f"{_episode}/end", "End an episode, or one agent's part.", m.End, m.Ended),
    "seats": Operation("GET", f"{_episode}/seats", "Which agents are the learner's.", None, m.Seats),
    "steps": Operation(
        "POST",
        "/v1/steps",
        "One tick of many episodes and agents. Each item gets a reply or an error.",
        list[m.Item],
        list[m.Acted],
    ),
    "act": Operation("POST", "/v1/act", "Actions without an episode.", m.Act, m.Actions),
    "upload": Operation(
        "POST",
        "/v1/trajectories",
        "Upload a trajectory. A list gets a receipt or an error for each.",
        m.Upload | list[m.Upload],
        m.UploadReceipt,
    ),
    "health": Operation("GET", "/v1/health", "The server's state, version and limits.", None, m.Health),
}
