"""One forward pass for the requests of many threads and processes."""

from paceline.sampling.inference.client import LocalClient
from paceline.sampling.inference.server import InferenceServer
