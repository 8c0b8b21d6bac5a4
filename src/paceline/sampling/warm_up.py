"""A few dummy steps that load or compile the kernels before they are needed."""

from collections.abc import Mapping

import numpy as np

from paceline.experience import Actor, Recorder, RecorderConfig, RolloutData, Steps
from paceline.sampling.policy_set import PolicySet


def warm_up(policies: PolicySet, actors: Mapping[str, Actor], state_size: int = 0) -> RolloutData:
    """Each of the `actors` plays two steps on zeros, in an environment of its own."""
    specs = [policies.specs[name] for name in actors]
    recorder = Recorder(specs, len(specs), RecorderConfig(), assign=lambda _, env, __: (env, 0))
    steps = Steps(len(specs), recorder.storage.observations.shape[1], recorder.storage.masks.shape[1])
    steps.count, steps.env[:] = len(specs), recorder.begin()[0]
    for index, spec in enumerate(specs):
        steps.observations[index, : spec.layout.observation.width] = spec.layout.observation.blank_row()
        steps.set_state(index, np.zeros(state_size))
    for _ in range(3):
        recorder.record(steps)
        for index, actor in enumerate(actors.values()):
            if asked := recorder.request(index):
                recorder.commit(index, asked[0], actor.decide(asked[1]))
    recorder.storage.rows["supplied"] = True  # Makes the update run its extra forward pass for lagged data.
    return recorder.cut()
