"""Ticks into a recorder, and actions out."""

import dataclasses
from collections.abc import Sequence
from functools import partial

import numpy as np

from paceline.config import Config
from paceline.experience.recorder import Recorder
from paceline.experience.rollout import Rollout
from paceline.experience.steps import Steps
from paceline.experience.tables import ACT
from paceline.serving.episodes import Agent, Episode
from paceline.serving.messages import Acted
from paceline.serving.policies import ServedPolicies
from paceline.serving.ticks import Event, Tick


class Stage:
    """A recorder in which each episode borrows an environment, and each of its agents a slot.

    Unless it is for `training`, it keeps no rows, and only carries recurrent states and random keys.
    """

    def __init__(self, policies: ServedPolicies, config: Config, training: bool) -> None:
        self._policies = policies
        lanes = [
            dataclasses.replace(each, recorded=each.recorded and training) for each in policies.lanes.values()
        ]
        self._recorded = np.array([lane.recorded for lane in lanes])
        self._recorder = Recorder(
            lanes,
            1,
            # A resumed run numbers its episodes from 0 again, and must not repeat their random choices.
            seed=int(np.random.SeedSequence([config.seed, policies.version, training]).generate_state(1)[0]),
            seating=partial(policies.seat, training=training),
            solo=False,
            team_reward=config.team_reward,
            chunk_length=config.chunk_length,
        )
        log = self._recorder.log
        self._steps = Steps(1, log.observations.shape[1], log.masks.shape[1])
        self._free_envs, self._free_slots = [0], list[int]()
        self.ticks = 0
        """Since the last cut."""
        self.decisions = 0
        """Those of policies that learn, ever."""
        self.abandoned = 0
        """Those of them that never heard of their outcome."""

    @property
    def env_steps(self) -> int:
        return self._recorder.env_steps

    @property
    def open_decisions(self) -> int:
        recorder = self._recorder
        return int(self._recorded[recorder.slots["policy"][recorder.playing()]].sum())

    @property
    def closed_decisions(self) -> int:
        segments = self._recorder.log.segments
        return int(segments["length"][self._recorded[segments["policy"]]].sum())

    def play(self, ticks: Sequence[Tick]) -> None:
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
        for index in range(len(self._recorded)) if asking else ():
            self._decide(index, asking)
        for tick in ticks:
            if tick.over:
                self._release(tick.episode)

    def abandon(self, episodes: Sequence[Episode]) -> None:
        """Their decisions stay as cut segments, but for each agent's last, which has no next observation."""
        if begun := [episode for episode in episodes if episode.env is not None]:
            before = self.open_decisions
            self._recorder.abandon(np.array([episode.env for episode in begun]))
            self.abandoned += before - self.open_decisions
        for episode in begun:
            self._release(episode)

    def cut(self, version: int) -> Rollout:
        self.ticks = 0
        return self._recorder.cut(version)

    def _begin(self, episodes: list[Episode]) -> None:
        for episode in episodes:
            if not self._free_envs:
                known = len(self._recorder.envs)
                self._recorder.add_envs(known)
                self._free_envs += reversed(range(known, 2 * known))
            episode.env = self._free_envs.pop()
        if episodes:
            self._recorder.begin(np.array([episode.env for episode in episodes], np.int64))

    def _write(self, episode: Episode, event: Event, over: bool) -> tuple[Agent, int]:
        steps, index, agent = self._steps, self._steps.count, episode.agents[event.agent]
        if agent.slot is None:
            agent.slot = self._free_slots.pop() if self._free_slots else len(steps.agents)
            steps.agents[agent.slot] = event.agent
        observed = event.observation is not None
        steps.events[index] = event.reward, episode.env, agent.slot, 0, event.status, observed, False, over
        steps.count += 1
        if event.observation is not None:
            steps.observations[index, : len(event.observation)] = event.observation
        if event.mask is not None:
            steps.set_masks(index, event.mask)
        if agent.taken:  # The recorder learns of a decision's true action from the event that answers it.
            steps.set_taken(index, *agent.taken)
            agent.taken = None
        return agent, agent.slot

    def _decide(self, index: int, asking: dict[int, tuple[Agent, Event]]) -> None:
        if not (asked := self._recorder.request(index)):
            return
        (slots, request), lane = asked, self._recorder.lanes[index]
        askers = [asking[slot] for slot in slots.tolist()]
        request.deterministic[:] = [event.deterministic for _, event in askers]
        response = self._policies.actors[lane.name].decide(request)
        actions = self._recorder.commit(index, slots, response).copy()
        self.decisions += len(askers) * lane.recorded
        for row, (agent, event) in enumerate(askers):
            if event.taken:
                agent.taken, actions[row] = event.taken, event.taken[0]
            elif event.deterministic and lane.recorded:  # It was not sampled, so PPO's ratio says nothing.
                agent.taken = actions[row].copy(), None
        codec = lane.layout.action
        for (_, event), action in zip(askers, codec.unstack(codec.read_batch(actions)), strict=True):
            event.reply = Acted(action, response.version)

    def _release(self, episode: Episode) -> None:
        assert episode.env is not None
        self._free_envs.append(episode.env)
        self._free_slots += [agent.slot for agent in episode.agents.values() if agent.slot is not None]
        episode.env = None


def rehearse(policies: ServedPolicies, config: Config, state_size: int = 0) -> Rollout:
    """Two made-up steps for each policy, so that kernels are loaded or compiled before a client waits."""
    lanes = list(policies.lanes.values())
    recorder = Recorder(
        lanes, len(lanes), seed=0, seating=lambda _, env, __: (env, 0), chunk_length=config.chunk_length
    )
    steps = Steps(len(lanes), recorder.log.observations.shape[1], recorder.log.masks.shape[1])
    steps.count, steps.env[:] = len(lanes), recorder.begin()[0]
    for index, lane in enumerate(lanes):
        steps.observations[index, : lane.layout.observation.numbers] = lane.layout.observation.starts
        steps.set_state(index, np.zeros(state_size))
    for _ in range(3):
        recorder.record(steps)
        for index, lane in enumerate(lanes):
            if asked := recorder.request(index):
                recorder.commit(index, asked[0], policies.actors[lane.name].decide(asked[1]))
    recorder.log.rows["supplied"] = True  # As lagged rows do, these need one more forward pass.
    return recorder.cut(policies.version)
