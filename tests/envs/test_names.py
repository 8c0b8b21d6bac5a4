"""Finding an environment, and giving it its arguments."""

from functools import partial

import gymnasium
import pytest
from gymnasium.envs.registration import EnvSpec

import paceline
from paceline.envs.factory import EnvFactory
from tests.probes import Probe, collect, small, trained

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


@pytest.mark.parametrize("name", ["highway-fast-v0", "PandaReach-v3", "AntMaze_UMaze-v5"])
def test_an_id_of_another_package_gets_no_false_lead(name):
    with pytest.raises(paceline.InputError, match=f"package:Id, as in my_package:{name}") as caught:
        collect(name, steps=1)
    assert "Did you mean" not in str(caught.value)


@pytest.mark.parametrize(
    ("name", "message"),
    [("Cartpole-v1", "Did you mean 'CartPole-v1'"), ("classic/tictactoe-v3", "has no ids. Upgrade it")],
)
def test_a_pettingzoo_without_ids_does_no_harm(name, message, monkeypatch):
    for registry in ("aec_registry", "parallel_registry"):
        monkeypatch.delattr(pytest.importorskip("pettingzoo"), registry, raising=False)
    with pytest.raises(paceline.InputError, match=message):
        collect(name, steps=1)


@pytest.mark.usefixtures("module")
@pytest.mark.parametrize("name", ["Needy-v0", "needy:make", "needy.py:make", "needy:Needy-v0"])
def test_a_missing_dependency_is_one_message(name, tmp_path, monkeypatch):
    (tmp_path / "needy.py").write_text("import absent_physics")
    monkeypatch.setitem(gymnasium.registry, "Needy-v0", EnvSpec("Needy-v0", "needy:make"))
    with pytest.raises(
        paceline.InputError, match="not installed: No module named 'absent_physics'"
    ) as caught:
        collect(name, steps=1)
    assert isinstance(caught.value, ModuleNotFoundError)


@pytest.mark.filterwarnings("ignore:.*precision lowered")
@pytest.mark.parametrize(
    ("env", "package"),
    [
        (Probe, "gymnasium"),
        ("tests.probes:Probe", "gymnasium"),
        ("classic/tictactoe-v3", "pettingzoo"),
        ("envpool/CartPole-v1", "envpool"),
        ("CartPole-v1", "gymnasium"),
    ],
)
def test_vector_takes_effect_or_draws_one_warning(env, package, caplog):
    pytest.importorskip(package)
    trained(env, vector=True)
    assert caplog.text.count("vector has no effect") == (env != "CartPole-v1")


def test_env_args_cannot_reach_a_made_environment():
    with pytest.raises(paceline.InputError, match="env_args cannot change"):
        collect([Probe(), Probe], episodes=1, env_args={"length": 5})


@pytest.mark.parametrize(
    ("name", "env_args", "rewards"),
    [
        ("ALE/MsPacman-v5", {}, {0, 10}),
        ("ALE/MsPacman-v5", {"reward_clipping": True}, {0, 1}),
        ("envpool/MsPacman-v5", {}, {0, 10}),
    ],
)
def test_atari_batches_give_the_games_score_and_all_its_lives(name, env_args, rewards):
    pytest.importorskip("ale_py" if name.startswith("ALE") else "envpool")
    make = partial(EnvFactory.of(name, env_args, vector=True).make, 0, 1)
    (segment,) = collect(make, lambda _: 0, steps=400, record_infos=True)
    assert set(segment.rewards.tolist()) == rewards
    assert segment.infos[-1]["lives"] < segment.infos[0]["lives"]
