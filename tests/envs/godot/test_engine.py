"""The example game in the real engine. tests/test_manual.py trains it, as docs/godot.md does."""

import shutil
from pathlib import Path

import pytest

from tests.probes import collect

pytestmark = pytest.mark.skipif(not shutil.which("godot3-server"), reason="godot3-server is not installed.")

CAMERA = """\
extends "res://plain_ship.gd"

func get_obs_space():
	return {"camera_2d": {"size": [3, 36, 40], "space": "box"}}

func get_obs():
	var image = Image.new()
	image.create(40, 36, false, Image.FORMAT_RGB8)
	image.lock()
	image.set_pixel(5, 2, Color(0, 1, 0))
	image.unlock()
	return {"camera_2d": image.get_data().hex_encode()}
"""


@pytest.fixture
def game(tmp_path, monkeypatch):
    for name in ("XDG_DATA_HOME", "XDG_CONFIG_HOME", "XDG_CACHE_HOME"):
        monkeypatch.setenv(name, str(tmp_path))
    return shutil.copytree(Path(__file__).parents[3] / "examples/godot", tmp_path / "coins") / "coins.sh"


@pytest.mark.parametrize(
    ("flags", "length"), [({"action_repeat": 60}, 4), ({"action_repeat": 30, "speedup": 4}, 8)]
)
def test_action_repeat_sets_the_steps_in_a_time_limit_at_any_speed(game, flags, length):
    def wait(_):
        return {"thrust": [0, 0], "grab": 0}

    first = collect(f"godot/{game}", wait, episodes=1, env_args=flags)[0]
    assert (len(first.rewards), first.ending) == (length, "truncated")


def test_a_pixel_of_the_engines_image_arrives_in_its_place(game):
    game.with_name("ship.gd").rename(game.with_name("plain_ship.gd"))
    game.with_name("ship.gd").write_text(CAMERA)
    image = collect(f"godot/{game}", steps=1)[0].observations["camera_2d"][0]
    assert (image.shape, image.sum(), image[2, 5, 1]) == ((36, 40, 3), 255, 255)


def test_the_game_connects_to_a_trainer_that_waits_for_the_editor(game, person, port):
    person.command = [game, "--fixed-fps", "60"]
    assert len(collect("godot/editor", steps=1, env_args={"port": port})) == 16
    assert [each.wait() for each in person.games] == [0]
