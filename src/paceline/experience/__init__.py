"""Rows and segments: how steps are recorded, stored and turned into advantages."""

from paceline.experience.advantages import AdvantageEstimator
from paceline.experience.buffer import Buffer, as_experience, put_experience, take_experience
from paceline.experience.episodes import Episode, EpisodeTable
from paceline.experience.exchange import Actor, Request, Response, extras_of
from paceline.experience.experience import Experience
from paceline.experience.recorder import SOLO_AGENT, UNBOUNDED, Recorder, RecorderConfig
from paceline.experience.rollout import Rollout, RolloutData
from paceline.experience.segment import FILTERED, Segment
from paceline.experience.staleness import is_fresh
from paceline.experience.steps import Steps
from paceline.experience.storage import PolicySpec, row_bytes
from paceline.experience.trajectory import Trajectory, to_experience
