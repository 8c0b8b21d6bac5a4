"""A game may put true and false into an observation, in the languages that have no types to prevent it."""

import json

import numpy as np
import pytest
from gymnasium import spaces

import paceline
from tests.exporting.engines import godot, run
from tests.exporting.policies import make_policy

PARTS = [("speed", spaces.Box(-1, 1, (2,))), ("door", spaces.Discrete(2)), ("keys", spaces.MultiBinary(2))]
GIVEN = json.dumps([True, 0.5, True, False, True])
SEEN = {"speed": [1, 0.5], "door": 1, "keys": [0, 1]}


def gdscript(folder):
    call = f'preload("res://policy.gd").act({GIVEN}, null, [])'
    (folder / "main.gd").write_text(
        f'extends SceneTree\nfunc _init():\n\tprint("action ", {call})\n\tquit()\n'
    )
    return godot(folder, "main.gd").stdout


def javascript(folder):
    program = f'import {{act}} from "./policy.mjs"; console.log("action", act({GIVEN}, null, []));'
    (folder / "main.mjs").write_text(program)
    return run("node", "main.mjs", cwd=folder).stdout


@pytest.mark.parametrize(("suffix", "engine"), [(".gd", gdscript), (".mjs", javascript)])
def test_a_bool_counts_as_a_number(suffix, engine, tmp_path):
    policy = make_policy(spaces.Dict(PARTS), spaces.Box(-9, 9, (2,)))
    paceline.export(policy, tmp_path / f"policy{suffix}")
    action = json.loads(engine(tmp_path).partition("action ")[2].splitlines()[0])
    np.testing.assert_allclose(action, policy.act(SEEN), atol=1e-4)
