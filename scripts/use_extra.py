"""For `try-extras`: uses an extra that takes more than one command, with nothing else installed."""

import sys
import threading

import gymnasium
import numpy as np

import paceline
from paceline.cli import main


class Filmed(gymnasium.Wrapper):
    """CartPole's own frames need pygame."""

    def __init__(self, render_mode: str | None = None) -> None:
        super().__init__(gymnasium.make("CartPole-v1"))
        self.unwrapped.render_mode = render_mode
        self.unwrapped.render = lambda: np.zeros((8, 8, 3), np.uint8)


def report() -> None:
    assert main(["train", f"{__file__}:Filmed", "--steps", "6k", "--out", "run"]) == 0
    assert main(["eval", "run", "--episodes", "1", "--video", "video.gif"]) == 0


def serve() -> None:
    env = gymnasium.make("CartPole-v1")
    spaces = {"observation": env.observation_space, "action": env.action_space}
    with paceline.Server(spaces, paceline.Config(steps=256), port=0) as server:
        training = threading.Thread(target=server.train)
        training.start()
        with paceline.Client(server.url) as client:
            while training.is_alive():
                episode = client.episode()
                observation, _ = env.reset()
                observation, reward, *_ = env.step(episode.step(observation))
                episode.end(observation, reward, terminated=False)
        assert server.metrics["env_steps"] >= 256


def minari() -> None:
    from minari import create_dataset_from_buffers
    from minari.data_collector import EpisodeBuffer

    episode = EpisodeBuffer(
        observations=np.zeros((11, 4), np.float32),
        actions=np.ones(10, np.int64),
        rewards=np.ones(10),
        terminations=np.arange(10) == 9,
        truncations=np.zeros(10, bool),
    )
    create_dataset_from_buffers("pole/right-v0", [episode] * 10, env="CartPole-v1")
    assert main(["imitate", "CartPole-v1", "--dataset", "pole/right-v0", "--out", "run"]) == 0


if __name__ == "__main__":
    {"report": report, "serve": serve, "minari": minari}[sys.argv[1]]()
