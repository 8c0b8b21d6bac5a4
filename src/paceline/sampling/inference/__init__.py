"""One forward pass for the requests of many threads and processes."""

from paceline.sampling.inference.batching import InferenceStats
from paceline.sampling.inference.client import InferenceClient, LocalClient
from paceline.sampling.inference.remote import InferenceHandle
from paceline.sampling.inference.server import InferenceServer

__all__ = ["InferenceClient", "InferenceHandle", "InferenceServer", "InferenceStats", "LocalClient"]
