"""`paceline eval --video` and `--render`."""

import sys
import tracemalloc

import gymnasium
import numpy as np
import pytest
from PIL import Image, ImageSequence

from paceline.cli import main
from paceline.evaluation import video
from tests.probes import Probe, trained


class Painter(Probe):
    """A red dot moves one pixel a step, over noise that never repeats if `noisy`."""

    def __init__(self, length=3, fps=10, noisy=False, modes=("rgb_array", "ansi"), render_mode=None):
        super().__init__(length)
        self.metadata = {"render_modes": modes, "render_fps": fps}
        self.render_mode, self.noisy = render_mode, noisy

    def step(self, action):
        if self.render_mode == "human":
            print("shown")
        return super().step(action)

    def render(self):
        if self.render_mode == "ansi":
            return f"<{self.steps}>"
        frame = self.np_random.integers(0, 1 + 3 * self.noisy, (64, 64, 3), np.uint8)
        frame[0, self.steps % 64] = 255, 0, 0
        return frame if self.render_mode else None


def without_arguments():
    return gymnasium.wrappers.TimeLimit(Painter(), 9)


def in_a_vector(render_mode=None):
    return gymnasium.vector.SyncVectorEnv([lambda: Painter(render_mode=render_mode)] * 2)


def dropping_the_mode(render_mode=None):
    return Painter()


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return str(trained(f"{__file__}:Painter", tmp_path_factory.mktemp("run")).out)


def frames_of(path):
    with Image.open(path) as gif:
        return [
            (np.array(each.convert("RGB")), each.info["duration"]) for each in ImageSequence.Iterator(gif)
        ]


def dots(frames):
    return [np.flatnonzero(pixels[0, :, 0] == 255).tolist() for pixels, _ in frames]


@pytest.mark.parametrize("factory", ["Painter", "without_arguments", "in_a_vector"])
def test_the_video_is_one_episode_from_reset_to_end(run, tmp_path, factory):
    assert main(["eval", run, "--env", f"{__file__}:{factory}", "--video", str(tmp_path / "new/a.gif")]) == 0
    frames = frames_of(tmp_path / "new/a.gif")
    assert dots(frames) == [[0], [1], [2], [3]]
    assert [duration for _, duration in frames] == [100, 100, 100, 1000]


def test_frames_too_brief_for_a_gif_are_skipped_so_that_it_keeps_time(run, tmp_path):
    main(["eval", run, "--env-arg", "fps=200", "--env-arg", "length=200", "--video", str(tmp_path / "a.gif")])
    *durations, _ = (duration for _, duration in frames_of(tmp_path / "a.gif"))
    assert min(durations) >= 20
    assert sum(durations) == pytest.approx(1000, abs=20)


def test_a_long_episode_is_streamed_and_cut_off(run, tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(video, "MOST_FRAMES", 1000)
    flags = ["--env-arg", "length=1100", "--env-arg", "noisy=true", "--episodes", "1"]
    main(["eval", run, "--video", str(tmp_path / "warm.gif")])
    tracemalloc.start()
    main(["eval", run, *flags, "--video", str(tmp_path / "a.gif")])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < (tmp_path / "a.gif").stat().st_size
    assert len(frames_of(tmp_path / "a.gif")) == 1000
    assert "ends after 1,000 frames" in capfd.readouterr().err


@pytest.mark.parametrize(("env", "least"), [("mpe/simple_spread-v4", 4), ("classic/tictactoe-v3", 6)])
def test_several_agents(env, least, tmp_path):
    trained(env, tmp_path / "run", env_args={"max_cycles": 3} if "mpe" in env else {})
    assert main(["eval", str(tmp_path / "run"), "--video", str(tmp_path / "a.gif"), "--episodes", "1"]) == 0
    frames = frames_of(tmp_path / "a.gif")
    assert len(frames) >= least
    assert (frames[0][0] != frames[-1][0]).any()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--env", "tests.probes:Probe", "--video", "a.gif"], "cannot render as rgb_array"),
        (["--env", "tests.probes:Probe", "--render"], "cannot render as"),
        (["--env", f"{__file__}:dropping_the_mode", "--video", "a.gif"], "render() returned None"),
        (["--video", "a.mp4"], "must end in .gif"),
        (["--video", "a.gif/b.gif"], "Cannot write"),
    ],
)
def test_errors_are_clear_and_spare_an_old_video(run, flags, words, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.gif").write_text("old")
    assert main(["eval", run, *flags, "--overwrite"]) == 2
    assert words in capfd.readouterr().err
    assert [(each.name, each.read_text()) for each in tmp_path.iterdir()] == [("a.gif", "old")]


@pytest.mark.parametrize(
    ("modes", "shown"), [("['ansi']", "<0>\n<1>\n<2>\n<3>\n"), ("['human']", "shown\n" * 3)]
)
def test_render_shows_every_step_of_every_episode(run, modes, shown, capfd):
    assert main(["eval", run, "--render", "--episodes", "2", "--env-arg", f"modes={modes}"]) == 0
    assert capfd.readouterr().err == shown * 2 + "Simulator steps: 6, for evaluation.\n"


@pytest.mark.skipif(sys.platform != "linux", reason="Other systems always have a display.")
def test_a_window_needs_a_display(run, monkeypatch, capfd):
    for name in ("DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER"):
        monkeypatch.delenv(name, raising=False)
    assert main(["eval", run, "--render", "--env-arg", "modes=['human', 'rgb_array']"]) == 2
    assert "no display" in capfd.readouterr().err
