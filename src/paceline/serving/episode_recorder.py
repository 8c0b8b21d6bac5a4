"""Records the ticks of served episodes and computes their actions."""

from collections.abc import Mapping, Sequence

import numpy as np

from paceline.config import Settings
from paceline.envs.steps import ACT, Steps
from paceline.policy import Network
from paceline.policy.actor import Actor, Request
from paceline.policy.temperature import decide_at
from paceline.rollout.experience import RolloutData
from paceline.rollout.policy_set import Teams
from paceline.rollout.recorder import Recorder, RecorderConfig
from paceline.rollout.tables import SEGMENTS
from paceline.serving.episodes import Agent, ServedEpisode
from paceline.serving.policies import ServedPolicies
from paceline.serving.protocol.messages import Acted
from paceline.serving.ticks import Event, Tick


class EpisodeRecorder:
    """A recorder in which each episode borrows an environment, and each of its agents a slot.

    Unless it is for `training`, it keeps no transitions, and only carries recurrent states and random keys.
    """

    def __init__(
        self, policies: ServedPolicies, config: Settings, training: bool, teams: Teams | None
    ) -> None:
        self._policies = policies
        specs = list((policies.set if training else policies.set.recording(False)).specs.values())
        self._recorded = np.array([spec.recorded for spec in specs])
        # A resumed run numbers its episodes from 0 again, and must not repeat their random choices.
        seed = int(np.random.SeedSequence([config.seed, policies.version, training]).generate_state(1)[0])
        recording = RecorderConfig(
            seed=seed, team_reward=config.team_reward, teams=teams, chunk_length=config.chunk_length
        )
        self._recorder = Recorder(specs, 1, recording, assign=self._assign, solo=False)
        storage = self._recorder.storage
        self._steps = Steps(1, storage.observations.shape[1], storage.masks.shape[1])
        self._free_envs, self._free_slots = [0], list[int]()
        self._episodes: dict[int, ServedEpisode] = {}
        self.ticks = 0
        """Ticks since the last `cut`."""
        self.decisions = 0
        """All actions chosen so far by policies that learn."""
        self.abandoned = 0
        """How many of those never got their outcome, because the episode expired."""

    @property
    def env_steps(self) -> int:
        return self._recorder.env_steps

    @property
    def open_decisions(self) -> int:
        recorder = self._recorder
        return int(self._recorded[recorder.slots["policy"][recorder.playing()]].sum())

    @property
    def closed_decisions(self) -> int:
        storage = self._recorder.storage
        segments = storage.segments[: storage.counts[SEGMENTS]]
        return int(segments["length"][self._recorded[segments["policy"]]].sum())

    def play(self, ticks: Sequence[Tick], actors: Mapping[str, Actor]) -> None:
        """Record one tick of each episode, and give each event that asks for an action its reply."""
        self._begin([tick.episode for tick in ticks if tick.episode.env is None])
        steps, asking = self._steps, dict[int, tuple[Agent, Event]]()
        steps.clear()
        if (needed := sum(len(tick.events) for tick in ticks)) > len(steps.events):
            steps.reserve(needed)
        for tick in ticks:
            episode = tick.episode
            assert episode.env is not None
            for event in tick.events:
                agent, slot = self._write(episode, event, tick.over)
                if event.status == ACT:
                    asking[slot] = agent, event
            if episode.state is not None and episode.training:
                steps.set_state(episode.env, episode.state)
        self._recorder.record(steps)
        self.ticks += len(ticks)
        if asking:
            for index in range(len(self._recorded)):
                self._decide(index, asking, actors)
        for tick in ticks:
            if tick.over:
                self._release(tick.episode)

    def abandon(self, episodes: Sequence[ServedEpisode]) -> None:
        """Keep their transitions as cut segments. Each agent's last action has no outcome, and is dropped."""
        if begun := [episode for episode in episodes if episode.env is not None]:
            before = self.open_decisions
            self._recorder.abandon(np.array([episode.env for episode in begun]))
            self.abandoned += before - self.open_decisions
        for episode in begun:
            self._release(episode)

    def cut(self, version: int) -> RolloutData:
        self.ticks = 0
        return self._recorder.cut(version)

    def _begin(self, episodes: list[ServedEpisode]) -> None:
        for episode in episodes:
            if not self._free_envs:
                known = len(self._recorder.envs)
                self._recorder.add_envs(known)
                self._free_envs += reversed(range(known, 2 * known))
            episode.env = self._free_envs.pop()
            self._episodes[episode.env] = episode
        if episodes:
            self._recorder.begin(np.array([episode.env for episode in episodes], np.int64))

    def _assign(self, agent: str, env: int, _: int) -> tuple[int, int]:
        return self._policies.set.assign(agent, self._policies.name_in(self._episodes[env], agent))

    def _write(self, episode: ServedEpisode, event: Event, over: bool) -> tuple[Agent, int]:
        steps, index, agent = self._steps, self._steps.count, episode.agents[event.agent]
        if agent.slot is None:
            agent.slot = self._free_slots.pop() if self._free_slots else len(steps.agents)
            steps.agents[agent.slot] = event.agent
        observed = event.observation is not None
        steps.events[index] = (
            event.reward,
            episode.env,
            agent.slot,
            0,
            event.status,
            observed,
            False,
            over,
            False,
            0,
        )
        steps.count += 1
        if agent.pending_cost is not None:
            steps.set_cost(index, agent.pending_cost)
            agent.pending_cost = None
        if event.observation is not None:
            steps.observations[index, : len(event.observation)] = event.observation
        if event.mask is not None:
            steps.set_masks(index, event.mask)
        if agent.taken:  # The recorder gets the action that was really taken with the agent's next event.
            steps.set_taken(index, *agent.taken)
            agent.taken = None
        return agent, agent.slot

    def _decide(
        self, index: int, asking: dict[int, tuple[Agent, Event]], actors: Mapping[str, Actor]
    ) -> None:
        if not (asked := self._recorder.request(index)):
            return
        (slots, request), spec = asked, self._recorder.specs[index]
        askers = [asking[slot] for slot in slots.tolist()]
        request.deterministic[:] = [event.deterministic for _, event in askers]
        actor = actors[spec.name]
        response = actor.decide(request)
        if isinstance(actor, Network) and any(event.temperature is not None for _, event in askers):
            _take_tempered_actions(actor, request, [event for _, event in askers])
        actions = self._recorder.commit(index, slots, response).copy()
        self.decisions += len(askers) * spec.recorded
        for row, (agent, event) in enumerate(askers):
            if event.taken:
                agent.taken, actions[row] = event.taken, event.taken[0]
            elif event.deterministic and spec.recorded:  # It was not sampled, so PPO's ratio is undefined.
                agent.taken = actions[row].copy(), None
        codec = spec.layout.action
        for (_, event), action in zip(askers, codec.unstack(codec.read_batch(actions)), strict=True):
            event.reply = Acted(action, response.version)

    def _release(self, episode: ServedEpisode) -> None:
        assert episode.env is not None
        self._free_envs.append(episode.env)
        del self._episodes[episode.env]
        self._free_slots += [agent.slot for agent in episode.agents.values() if agent.slot is not None]
        episode.env = None


def _take_tempered_actions(network: Network, request: Request, events: Sequence[Event]) -> None:
    """They are not the policy's samples, so they count as actions that the simulator chose."""
    temperatures = np.array([event.temperature or 0 for event in events])
    for event, action in zip(events, decide_at(network, request, temperatures).actions, strict=True):
        if event.temperature is not None and not event.taken:
            event.taken = action, None
