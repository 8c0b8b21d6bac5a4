"""The torch backend: CNNs, the user's own modules and losses, and GPUs."""

from paceline.backends.torch.backend import TorchBackend
from paceline.backends.torch.user_code import Minibatch, Outputs

__all__ = ["Minibatch", "Outputs", "TorchBackend"]
