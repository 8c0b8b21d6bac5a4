"""`paceline check`: finds problems in an environment by running a few episodes with random actions."""

from paceline.checking.check_env import CheckResult, check
