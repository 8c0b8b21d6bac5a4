"""Play at a temperature: 0 takes the most likely actions, 1 samples as in training, and more plays worse."""

import dataclasses

import numpy as np

from paceline.config.values import checked, number
from paceline.policy.actor import Request, Response
from paceline.policy.backend import Network
from paceline.spaces import Array

HOTTEST = 1e6
_COLDEST = 1e-6


def as_temperature(value: object) -> float:
    return checked("temperature", number(0, HOTTEST), value)


def decide_at(network: Network, request: Request, temperature: float | Array) -> Response:
    """Choose actions at a temperature.

    Logits are divided by it, and standard deviations multiplied. It is one number, or one for each row.
    """
    distribution = network.snapshot.architecture.distribution
    codec = distribution.codec
    temperatures = np.broadcast_to(np.float32(temperature), len(request))[:, np.newaxis]
    outputs, memory = network.outputs(request)
    outputs = outputs.copy()
    outputs[:, : codec.logits] /= np.maximum(temperatures, _COLDEST)
    likeliest, sampled = (
        network.sample(
            dataclasses.replace(request, deterministic=flags), outputs, memory, squashes=False
        ).actions
        for flags in (np.ones(len(request), bool), temperatures[:, 0] == 0)
    )
    actions = np.where(codec.categories > 0, sampled, likeliest + temperatures * (sampled - likeliest))
    return Response(distribution.squashed(actions), None, memory, network.snapshot.version)


class TemperedActor:
    def __init__(self, network: Network, temperature: float) -> None:
        self._network, self._temperature = network, temperature
        self.snapshot, self.memory_size = network.snapshot, network.memory_size

    def decide(self, request: Request) -> Response:
        return decide_at(self._network, request, self._temperature)
