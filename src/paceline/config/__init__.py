"""Settings: what they are, how their values are checked, and their TOML form."""

from paceline.config.files import read_settings, to_toml
from paceline.config.settings import Config

__all__ = ["Config", "read_settings", "to_toml"]
