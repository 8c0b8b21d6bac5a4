"""The torch backend: CNNs, recurrent networks, custom modules and losses, and GPUs."""

from paceline.backends.torch.backend import TorchBackend
from paceline.backends.torch.loss import Minibatch, Outputs

__all__ = ["Minibatch", "Outputs", "TorchBackend"]
