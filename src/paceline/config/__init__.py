"""Settings and hyperparameters: their declarations, their validation and their defaults."""

from paceline.config.settings import Config, Settings
