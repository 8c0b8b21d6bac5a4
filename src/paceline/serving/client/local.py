"""Running the policy on the client, and uploading its trajectories."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

import numpy as np

from paceline import serialization
from paceline.backends import BackendChoice
from paceline.envs.steps import SOLO_AGENT
from paceline.errors import InputError
from paceline.policy import Policy, network_of
from paceline.policy.format import read_snapshot
from paceline.rollout.tables import Ending
from paceline.rollout.trajectory import Trajectory, to_experience
from paceline.runs import migrate
from paceline.serving.protocol import RequestError, packed
from paceline.serving.values import mask_inside, missing_mask
from paceline.spaces import Array, Codec, Layout, stack_frames

_PIECE_BYTES = 2**21  # Large frames are uploaded sooner, to stay well within the default limit on a body.


def read_policy(content: bytes, known: Policy | None) -> Policy:
    """Return the policy in a download, reusing the `known` policy's backend if the architecture fits."""
    snapshot = read_snapshot(migrate.checkpoint(serialization.decode(content, "The server's policy")))
    if known and known.snapshot.architecture == snapshot.architecture:
        return Policy(network_of(known).rebuild(snapshot))
    return BackendChoice(device="cpu").policy(snapshot)


def upload_body(trajectory: Trajectory, layout: Layout) -> dict[str, Any]:
    """Return a trajectory as the body of an upload. Raises InputError if it is invalid."""
    _refuse_critic_keys(layout)
    experience = to_experience(trajectory, layout)
    codec = layout.observation
    *observations, final = (
        packed(observation, codec.space) for observation in _values(codec, experience.observations)
    )
    return {
        "version": trajectory.version,
        "agent": trajectory.agent,
        "observations": observations,
        "actions": _values(layout.action, experience.actions[:-1]),
        "log_probs": experience.rows["log_prob"][:-1],
        "rewards": experience.rows["reward"][:-1],
        "ending": str(trajectory.ending),
        "final_observation": final,
        "action_masks": experience.masks[:-1] if experience.segments["masked"][0] else None,
        "states": None if trajectory.states is None else list(trajectory.states),
        "memory": trajectory.memory,
        "trainable": None if trajectory.trainable is None else experience.rows["trainable"][:-1],
    } | ({} if trajectory.costs is None else {"costs": experience.rows["cost"][:-1]})


def _refuse_critic_keys(layout: Layout) -> None:
    if layout.critic:
        raise InputError("This client cannot upload critic_keys. Let the server act, with Client.episode.")


def _values(codec: Codec, rows: Array) -> list[Any]:
    """Decode rows into values of the codec's space."""
    return list(codec.unstack(codec.read_raw(rows)))


class LocalEpisode:
    """One agent's episode in which the policy runs on the client. `Client.local_episode` returns it.

    It is uploaded in pieces, each played by one policy version, so a long episode is trained on as it runs.
    """

    def __init__(
        self,
        fetch: Callable[[], Policy],
        send: Callable[[dict[str, Any]], bool],
        agent: str | None,
        upload_every: int,
    ) -> None:
        """`fetch` returns the server's current policy. `send` uploads, and returns True if accepted."""
        self._fetch = fetch
        self._send = send
        self._agent = agent
        self._upload_every = upload_every
        self._policy = fetch()
        self._layout = self._policy.snapshot.architecture.layout
        self._rnn_state: Array | None = None
        self._frames: list[Any] = []
        self._masked = self._layout.observation.has_mask
        self._total = 0.0
        self._length = 0
        self._begin_piece()
        _refuse_critic_keys(self._layout)
        self.accepted = 0
        """The number of transitions that the server has accepted for training."""

    def step(
        self, observation: Any, reward: float = 0.0, *, action_mask: Any = None, state: Any = None
    ) -> Any:
        """Record an observation and return a sampled action.

        Args:
            observation: The current observation. With `frame_stack`, only the newest frame.
            reward: The reward earned since the last call.
            action_mask: True or 1 for each legal choice.
            state: The global state, for MAPPO.
        """
        policy, layout = self._policy, self._layout
        action_mask = mask_inside(layout, observation) if action_mask is None else action_mask
        if action_mask is None and self._masked:
            raise missing_mask("action_mask")
        seen, frames = self._stacked(observation)
        request = policy.request(seen, self._rnn_state, False, action_mask=action_mask, agent=self._agent)
        self._frames = frames
        self.reward(reward)
        piece_bytes = len(self._rewards) * request.observations.nbytes
        if len(self._rewards) >= self._upload_every or piece_bytes >= _PIECE_BYTES:
            self._upload(Ending.CUT, request.observations[0], state)
            self._policy = policy = self._fetch()
        response = policy.decide(request)
        assert response.log_probs is not None
        self._rnn_state = None if response.memory is None else response.memory[0]
        self._masked |= action_mask is not None
        self._rows.append(
            (request.observations[0], request.masks[0], response.actions[0], response.log_probs[0])
        )
        self._rewards.append(0.0)
        if state is not None:
            self._states.append(deepcopy(state))
        self._length += 1
        return layout.action.unstack(layout.action.read_batch(response.actions))[0]

    def reward(self, reward: float) -> None:
        """Report a reward between steps.

        Args:
            reward: Added to the reward of the latest action.
        """
        self._total += float(reward)
        if self._rewards:
            self._rewards[-1] += float(reward)

    def end(
        self, observation: Any = None, reward: float = 0.0, *, terminated: bool, state: Any = None
    ) -> dict[str, Any]:
        """End the episode and upload its remaining transitions.

        Args:
            observation: The final observation, to bootstrap from on truncation. Default: the last step's.
            reward: The reward earned since the last call.
            terminated: True if the episode terminated, False if it was truncated.
            state: The final global state, for MAPPO. Default: the last step's.

        Returns:
            A dict with the episode's `return` and `length`, and `finished`, which is True.
        """
        final = (
            None if observation is None else self._layout.observation.encode(self._stacked(observation)[0])
        )
        self.reward(reward)
        if self._rows:
            ending = Ending.TERMINATED if terminated else Ending.TRUNCATED
            self._upload(ending, self._rows[-1][0] if final is None else final, state)
        return {"return": self._total, "length": self._length, "finished": True}

    def _stacked(self, observation: Any) -> tuple[Any, list[Any]]:
        architecture = self._policy.snapshot.architecture
        return stack_frames(
            architecture.layout.observation, architecture.frame_stack, observation, self._frames
        )

    def _begin_piece(self) -> None:
        self._rows: list[tuple[Array, Array, Array, float]] = []
        self._rewards: list[float] = []
        self._states: list[Any] = []
        self._first_rnn_state = self._rnn_state

    def _upload(self, ending: Ending, final: Array, state: Any) -> None:
        layout = self._layout
        steps = len(self._rows)
        observations, masks, actions, log_probs = map(np.array, zip(*self._rows, strict=True))
        last_state = self._states[-1:] if state is None else [state]
        trajectory = Trajectory(
            observations=layout.observation.read_raw(observations),
            actions=layout.action.read_raw(actions),
            rewards=self._rewards,
            log_probs=log_probs,
            ending=ending,
            final_observation=_values(layout.observation, final[np.newaxis])[0],
            masks=masks if self._masked else None,
            agent=self._agent or SOLO_AGENT,
            version=self._policy.version,
            states=self._states + last_state or None,
            memory=self._first_rnn_state,
        )
        earlier = {"earlier_return": self._total - sum(self._rewards), "earlier_steps": self._length - steps}
        try:
            if self._send(upload_body(trajectory, layout) | earlier):
                self.accepted += steps
        except RequestError as error:
            # Training is over, or the server went back to an older checkpoint. The episode continues anyway.
            if error.code not in ("not_training", "unknown_version"):
                raise
        self._begin_piece()
