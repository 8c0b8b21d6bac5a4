"""Finding an environment, and giving it its arguments."""

from functools import partial

import gymnasium
import pytest

import paceline
from tests.probes import Probe, collect, small

MODULE = """
import gymnasium
from tests.probes import Probe

def make(length):
    return Probe(length)

gymnasium.register("Listed-v0", make)
gymnasium.register("Unversioned", make)
"""


@pytest.fixture
def module(tmp_path, monkeypatch):
    (tmp_path / "own_module.py").write_text(MODULE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)


@pytest.mark.usefixtures("module")
@pytest.mark.filterwarnings("ignore:.*Overriding environment")
@pytest.mark.parametrize(
    "name", ["own_module:make", "own_module.py:make", "own_module:Listed-v0", "own_module:Unversioned"]
)
def test_each_form_of_name_is_found_and_gets_the_arguments(name):
    assert list(map(len, collect(name, episodes=1, env_args={"length": 7}))) == [7]


@pytest.mark.parametrize(
    ("env", "env_args", "message"),
    [
        ("Cartpole-v1", {}, "Did you mean 'CartPole-v1'"),
        ("tests.probes:Prob", {}, "Did you mean 'Probe'"),
        ("HalfCheetah-v2", {}, "HalfCheetah-v2 cannot be made"),
        ("absent.module:make", {}, "no module 'absent.module'"),
        ("absent.py:make", {}, "Cannot read absent.py"),
        ("envs.py", {}, "envs.py:make_env"),
        ("Pendulum-v1", {"render_mod": "human"}, "no argument 'render_mod'. Did you mean 'render_mode'"),
        (Probe, {"lenght": 2}, "Did you mean 'length'"),
        (lambda length: Probe(length), {}, "needs.*'length'.*env_args"),
        (lambda: None, {}, "must return an environment"),
        (Probe(), {}, "function that makes one"),
        ([Probe, partial(Probe, action_space=gymnasium.spaces.Discrete(3))], {}, "spaces differ"),
        ([Probe] * 3, {}, "3 factories, but num_envs is 2"),
        ([], {}, "empty"),
    ],
)
def test_an_unusable_environment_is_refused_before_anything_is_written(env, env_args, message, tmp_path):
    with pytest.raises(paceline.InputError, match=message):
        paceline.Trainer(env, small(env_args=env_args), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_type_error_inside_a_factory_stays_the_users_own():
    with pytest.raises(TypeError, match="length"):
        paceline.Trainer(lambda: (lambda length: None)(), small())


def test_a_factory_that_returns_one_object_again_is_refused():
    env = Probe()
    with pytest.raises(paceline.InputError, match="same environment object"):
        paceline.Sampler(lambda: env, "random", num_envs=2)
