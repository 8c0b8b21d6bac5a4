"""Settings and hyperparameters: their declarations, validation and TOML form."""

from paceline.config.files import read_settings, to_toml
from paceline.config.settings import Config
