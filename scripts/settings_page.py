"""Write docs/settings.md from the fields of `Config`: python scripts/settings_page.py"""

import dataclasses
from collections import defaultdict
from pathlib import Path

from paceline.cli.parsing import default_of, flag_of
from paceline.config.settings import Config, Tag, tagged

PAGE = Path(__file__).parent.parent / "docs" / "settings.md"

INTRODUCTION = """\
# Settings

Each setting is a field of `paceline.Config`, a key in a `--config` file and a flag. Flags override the
file. A run's `config.toml` holds all its settings, and marks those that you gave. `--config` takes it, and
repeats the run. In a copy, delete a line to get its default.

```toml
steps = "2M"                 # a count is 2000000, 2_000_000, 2e6, "2M" or "2000k"
hidden = [128, 128]
normalize_returns = false    # as a flag: --no-normalize-returns

[env_args]                   # as flags: --env-arg continuous=true --env-arg gravity=-9.0
continuous = true
gravity = -9.0
```

A default may follow the spaces, the number of agents or the time limit, but never an environment's name.
TOML has no null, so an environment's argument of None is written `{ none = true }`.
A setting that cannot take effect in a run gets a warning.
The settings marked † may change when a run is resumed.
"""


def page() -> str:
    groups = defaultdict(list)
    for field in dataclasses.fields(Config):
        mark = " †" if field.name in tagged(Tag.RESUMABLE) else ""
        usage = f"{flag_of(field)} {field.metadata['kind'].metavar}".strip().replace("|", "\\|")
        text = f"{field.metadata['help']} {default_of(field)}".strip()
        groups[field.metadata["group"]].append(f"| `{field.name}`{mark} | `{usage}` | {text} |\n")
    header = "| setting | flag | meaning |\n| --- | --- | --- |\n"
    sections = [
        f"\n## {name[0].upper()}{name[1:]}\n\n{header}{''.join(rows)}" for name, rows in groups.items()
    ]
    return INTRODUCTION + "".join(sections)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
