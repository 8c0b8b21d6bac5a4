"""Send the metrics to a tracker of your own through a callback. Here the tracker is a SQLite database."""

import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

import paceline


class SqliteTracker(paceline.Callback):
    def __init__(self, path):
        self.path = path

    def on_start(self, trainer):
        self.database = sqlite3.connect(self.path)
        with self.database:
            self.database.execute("CREATE TABLE IF NOT EXISTS metrics (step, name, value)")
            # A resumed run repeats the updates that came after its checkpoint.
            self.database.execute("DELETE FROM metrics WHERE step > ?", [trainer.env_steps])

    def on_update(self, trainer, metrics):
        step = metrics["env_steps"]
        rows = [(step, name, value) for name, value in metrics.items() if isinstance(value, int | float)]
        with self.database:
            self.database.executemany("INSERT INTO metrics VALUES (?, ?, ?)", rows)

    def on_end(self, trainer):
        self.database.close()


with tempfile.TemporaryDirectory() as folder:
    path = Path(folder, "metrics.sqlite")
    config = paceline.Config(steps=50_000)
    with paceline.Trainer("CartPole-v1", config, callbacks=[SqliteTracker(path)]) as trainer:
        trainer.train()

    with closing(sqlite3.connect(path)) as database:
        for step, value in database.execute("SELECT step, value FROM metrics WHERE name = 'episode_return'"):
            print(f"{step:>6} steps: return {value:.1f}")
