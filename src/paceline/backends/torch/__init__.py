"""The torch back end: CNNs, recurrent networks, the user's own modules and loss, and GPUs."""

from paceline.backends.torch.backend import TorchBackend
from paceline.backends.torch.loss import Minibatch, Outputs

__all__ = ["Minibatch", "Outputs", "TorchBackend"]
