"""Self-play with ratings, a pool of opponents, and teams."""

import json
import shutil
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from pettingzoo import ParallelEnv

import paceline
from paceline import serialization
from paceline.algorithms.league import League
from paceline.cli import main
from paceline.policy import network_of
from paceline.ratings import Games, Ratings, is_lopsided
from paceline.runs import migrate
from paceline.runs.folder import RunFolder
from tests.games import Nim, tiny, trained
from tests.reporting.test_report import report
from tests.serving.harness import LINE, served
from tests.training.test_many_agents import Watcher, best_move

NIM, PERFECT = "tests.games:Nim", "tests.training.test_many_agents:best_move"


def test_ratings_and_their_intervals_are_those_of_the_true_strengths():
    random, true, covered = np.random.default_rng(0), {"a": 0, "b": 150, "c": 500}, []
    for _ in range(200):
        ratings = Ratings.unknown(list(true))
        for one, other in [("b", "a"), ("c", "b")] * 4:
            chance = 1 / (1 + 10 ** ((true[other] - true[one]) / 400))
            ratings = ratings.with_games([Games(one, other, random.binomial(50, chance), 50)])
        covered.append(ratings.of("c", "a").low < 500 < ratings.of("c", "a").high)
    assert np.mean(covered) == pytest.approx(0.95, abs=0.04)


def test_a_perfect_record_has_a_finite_rating_with_a_wide_interval():
    rating = Ratings.unknown(["a", "b"]).with_games([Games("a", "b", 100, 100)]).of("a", "b")
    assert 0 < rating.low < 700 < rating.rating < 1500


class Duel(paceline.CompiledParallelEnv):
    """Two a side. Each agent sees a mark and aims at it, and the side that misses less wins."""

    state_dtype = (("marks", "f8", 4),)

    def __init__(self):
        super().__init__()
        self.possible_agents = ["red_0", "red_1", "blue_0", "blue_1"]
        self.single_observation_space = self.single_action_space = Box(-1, 1, (1,))

    @staticmethod
    def start(state, params, rng):
        for agent in range(4):
            state["marks"][agent] = rng.uniform(-1, 1)

    @staticmethod
    def advance(state, params, actions, rewards, rng):
        lead = 0.0
        for agent in range(4):
            lead += abs(actions[agent, 0] - state["marks"][agent]) * (1 if agent > 1 else -1)
        rewards[0], rewards[2] = np.sign(lead), -np.sign(lead)  # Only the captains are paid.
        return True

    @staticmethod
    def observe_agent(state, params, agent, out):
        out[0] = state["marks"][agent]


def half_way(observation):
    return observation / 2


@pytest.fixture(scope="module")
def duel(tmp_path_factory):
    run = tmp_path_factory.mktemp("duel")
    settings = {"self_play": True, "team_reward": True, "pool_every": 2, "pool_size": 6, "threads": 1}
    config = paceline.Config(steps=30_000, rollout_steps=32, epochs=4, **settings)
    with paceline.Trainer(f"{__name__}:Duel", config, run) as trainer:
        trainer.train()
    return run


def run_json(capsys, *arguments):
    assert main([*map(str, arguments), "--json"]) == 0
    return json.loads(capsys.readouterr().out.splitlines()[-1])


@pytest.mark.learns
def test_two_a_side_rises_in_rating_and_beats_a_script(duel, capsys):
    lines = RunFolder(duel).metrics()
    assert abs(lines[0]["rating"]) < 150
    assert lines[-1]["rating_low"] > 250
    assert lines[-1]["teams"].keys() == {"red", "blue"}
    assert sum(each["win_rate"] for each in lines[-1]["teams"].values()) == pytest.approx(1)
    result = run_json(
        capsys, "eval", duel, "--checkpoint", "best", "--opponent", f"{__name__}:half_way", "--episodes", 100
    )
    assert result["wins"] > 85
    text = report(duel, out=duel / "report.html")
    assert text.index("Rating by steps") < text.index("Final scores")
    for words in ("Win rate by seat", "Return by agent", "Learner's score"):
        assert words in text


@pytest.mark.learns
def test_the_rating_in_training_agrees_with_a_tournament_and_levels_differ(duel, capsys):
    players = ["random", *(f"{duel}@{level}" for level in ("easy", "medium", "hard"))]
    ratings = run_json(capsys, "tournament", *players, "--stochastic", "--games", 300)["ratings"]
    assert list(ratings) == players[::-1]
    assert ratings[players[-1]]["rating"] == pytest.approx(RunFolder(duel).metrics()[-1]["rating"], rel=0.25)
    version = paceline.load(duel, checkpoint="easy").version
    assert version not in RunFolder(duel).versions()
    assert paceline.load(duel, checkpoint=version).version == version


@pytest.mark.learns
def test_a_higher_temperature_plays_worse(duel):
    policy = paceline.load(duel)
    wins = [
        paceline.evaluate(policy, Duel, 200, opponent=half_way, temperature=each).wins for each in (0, 2, 9)
    ]
    assert wins[0] > wins[1] + 20 > wins[2] + 40
    compared = paceline.compare(
        {"run": duel, "script": half_way}, opponent=half_way, episodes=200, temperature=9
    )
    assert compared.evaluations["run"].wins == wins[2]
    sampled = policy.act_batch(np.zeros((4000, 1)), temperature=0.5)
    assert sampled.std() == pytest.approx(0.5 * np.exp(policy.snapshot.weights["log_std"][0]), rel=0.1)
    assert policy.episode().act([0.3], False, temperature=0) == pytest.approx(policy.act([0.3]))
    with pytest.raises(paceline.InputError, match="temperature must be"):
        policy.act([0], temperature=-1)


@pytest.mark.learns
def test_a_temperature_divides_the_logits_and_keeps_the_mask():
    untrained = trained(Nim, tiny(1, learning_rate=0)).policy()
    weights = untrained.snapshot.weights | {"actor.1.bias": np.float32([0, 1, 2])}
    policy = paceline.Policy(network_of(untrained).rebuild(untrained.snapshot.replace(weights=weights)))

    def log_odds(temperature):
        actions = policy.act_batch(
            np.full(40_000, 6), action_masks=[[1, 1, 0]] * 40_000, temperature=temperature
        )
        assert actions.max() == 1
        return np.log(actions.mean() / (1 - actions.mean()))

    assert abs(log_odds(1)) > 0.3
    assert log_odds(1) == pytest.approx(2 * log_odds(2), abs=0.12)


def test_the_pool_keeps_a_spread_of_the_past():
    league, versions = League.new(paceline.Config(pool_size=6)), [0] * 6
    for version in range(10, 1001, 10):
        place = league.slot_for(version, versions)
        league, versions[place] = league.with_snapshot(place), version
    assert max(versions) == 1000
    assert np.diff([0, *sorted(versions)]).max() < 350


@pytest.mark.learns
def test_the_learner_meets_most_the_opponent_that_it_loses_to(tmp_path, capsys):
    watcher, settings = Watcher(), {"self_play": True, "pool_size": 1, "pool_every": 100, "learning_rate": 0}
    config = tiny(15, rollout_steps=60, pool_opponent=PERFECT, pool_share=1, **settings)
    trained(NIM, config, tmp_path, callbacks=[watcher])
    met = Counter(name for episode in watcher.episodes for name in episode.policies.values())
    assert met["past/2"] > 2 * max(met["past/0"], met["past/1"]) > 0
    assert {segment.policy for segment in watcher.segments} == {"player"}
    assert run_json(capsys, "eval", tmp_path)["policies"].keys() == {"policy", "opponent"}


def test_another_run_in_the_pool_is_kept_for_a_resume(tmp_path):
    other = tmp_path / "other"
    trained(NIM, tiny(hidden=(3,)), other)
    trained(NIM, tiny(self_play=True, pool_every=1, pool_opponent=f"{other}@3"), tmp_path / "run")
    other.rename(tmp_path / "moved")
    with paceline.Trainer.resume(tmp_path / "run", steps=200) as trainer:
        assert {"***/other@3", "random"} < {row["name"] for row in trainer.train()["league"]}
    assert paceline.load(tmp_path / "run").version == trainer.version
    renamed = 'names=["left", "right"]'
    assert main(["eval", str(tmp_path / "run"), "--env-arg", renamed]) == 0


def test_a_run_that_was_stored_without_ratings_gets_them_when_it_resumes(tmp_path):
    run = shutil.copytree(Path(__file__).parents[1] / "runs/format-1/multi-agent", tmp_path / "run")
    with paceline.Trainer.resume(run, steps=2 * RunFolder(run).read()["env_steps"], trust=True) as trainer:
        assert "rating" in trainer.train()
    assert [snapshot["version"] for snapshot in RunFolder(run).read()["pool"]] == [6, 2]


def test_stored_opponents_that_never_played_do_not_stop_a_resume():
    entries = serialization.read(max(Path(__file__).parents[1].glob("runs/format-2/league/checkpoints/0*")))
    entries["config"] |= {"pool_share": 0.0, "pool_opponent": ["bot.py:act"]}
    migrated = migrate.checkpoint(entries)
    assert migrated["config"]["pool_opponent"] == []
    assert migrate.true_edits({"pool_opponent": ("bot.py:act",)}, migrated) == {}


@pytest.mark.learns
def test_sides_with_different_spaces_each_get_a_policy_and_a_pool(tmp_path, capsys):
    watcher, config = Watcher(), tiny(4, rollout_steps=25, self_play=True, pool_every=2, eval_every=200)
    metrics = trained("mpe/simple_tag-v4", config, tmp_path, callbacks=[watcher]).metrics
    pairs = {(each.policies["adversary_0"], each.policies["agent_0"]) for each in watcher.episodes}
    assert ("adversary", "agent") in pairs
    assert {name.split("/")[-1] for pair in pairs for name in pair if "/" in name} == {"adversary", "agent"}
    assert {"rating", "eval_return"} < metrics.keys()
    assert len(run_json(capsys, "tournament", tmp_path, f"{tmp_path}@2", "--games", 2)["ratings"]) == 2


class Chase(ParallelEnv):
    """Each aims at a mark. The prey always earns more than the hunter, but each earns more by aiming well."""

    possible_agents = ("hunter", "prey")

    def __init__(self, prey_width=1):
        self.widths = {"hunter": 1, "prey": prey_width}

    def observation_space(self, agent):
        return Box(-1, 1, (self.widths[agent],))

    def action_space(self, agent):
        return Box(-1, 1, (1,))

    def reset(self, seed=None, options=None):
        self.agents, self.mark = list(self.possible_agents), np.random.default_rng(seed).uniform(-1, 1)
        return self._observations(), {}

    def step(self, actions):
        self.agents = []
        rewards = {agent: 10 * (agent == "prey") - abs(aim[0] - self.mark) for agent, aim in actions.items()}
        return self._observations(), rewards, dict.fromkeys(actions, True), {}, {}

    def _observations(self):
        return {agent: np.full(width, self.mark) for agent, width in self.widths.items()}


CHASE = f"{__name__}:Chase"


def exact(observation):
    return observation[:1]


@pytest.mark.learns
def test_a_tournament_allows_for_a_side_that_always_earns_more(capsys):
    players = [f"{__name__}:exact", f"{__name__}:half_way", "random"]
    result = run_json(capsys, "tournament", *players[::-1], "--env", CHASE, "--games", 60)
    assert list(result["ratings"]) == players
    assert result["ratings"][players[1]]["low"] > 0
    assert result["matches"][0]["sides"]["prey"]["advantage"] == pytest.approx(10, abs=0.3)
    assert main(["tournament", *players[1:], "--env", CHASE, "--games", "10"]) == 0
    assert "The side prey nearly always earns more" in capsys.readouterr().out
    assert paceline.evaluate(exact, Chase, 10, opponent="random").sides["hunter"]["wins"] == 0


@pytest.mark.learns
def test_a_league_allows_for_a_side_that_always_earns_more():
    settings = {"self_play": True, "pool_share": 1, "pool_size": 1, "pool_every": 5, "learning_rate": 0}
    trainer = trained(CHASE, tiny(10, rollout_steps=10, pool_opponent=f"{__name__}:exact", **settings))
    strongest = trainer.metrics["league"][0]
    assert strongest["name"].endswith(":exact")
    assert strongest["low"] > 100


@pytest.mark.parametrize(
    ("leads", "lopsided"),
    [
        ([2, 2, 0, 2], False),
        ([3, -1, 2, -2], False),
        ([0, 0], False),
        ([3, 0, 1, np.nan], True),
        ([-1, -2], True),
    ],
)
def test_only_a_steady_lead_of_varying_size_is_lopsided(leads, lopsided):
    assert is_lopsided(np.array(leads)) == lopsided


@pytest.fixture(scope="module")
def chase(tmp_path_factory):
    """A run with a policy for each side."""
    run = tmp_path_factory.mktemp("chase")
    trained(CHASE, tiny(2, self_play=True, pool_every=1, env_args={"prey_width": 2}), run)
    return run


def test_a_frozen_run_with_several_policies_gives_that_of_the_same_name(chase):
    trainer = trained(partial(Chase, 2), tiny(1, frozen={"prey": f"{chase}@1"}))
    assert trainer.metrics["policies"].keys() == {"hunter", "prey"}
    with pytest.raises(paceline.InputError, match=r"none for 'boss'. Write \S+#hunter or \S+#prey"):
        trained(partial(Chase, 2), tiny(1, policy_map={"prey": "boss"}, frozen={"boss": str(chase)}))


@pytest.mark.parametrize(
    ("env", "name", "settings", "words"),
    [
        (Nim, "", {"self_play": True}, "no policy for the agent 'player_0'"),
        (partial(Chase, 2), "#prey", {"self_play": True}, "cannot play every side"),
        (partial(Chase, 2), "#hunter", {"frozen": {"prey": "random"}}, "but 'prey' needs"),
    ],
)
def test_an_opponent_that_does_not_fit_is_refused_before_training(chase, env, name, settings, words):
    with pytest.raises(paceline.InputError, match=f"eval_opponent is .*{words}"):
        paceline.Trainer(env, tiny(eval_every=1, eval_opponent=f"{chase}{name}", **settings))


def test_a_run_of_another_game_is_refused_in_a_tournament(chase, capsys):
    assert main(["tournament", str(chase), "random", "--env", NIM]) == 2
    assert "The policy cannot play every side of this game. It has no policy for" in capsys.readouterr().err


def test_a_missing_version_lists_those_of_the_pool_too(chase):
    with pytest.raises(paceline.InputError, match=r"It has \[0, 1, 2\]"):
        paceline.load(chase, "prey", checkpoint=7)


def test_settings_that_self_play_cannot_follow_are_named():
    with pytest.raises(paceline.InputError, match='sharing="all" needs agents with the same spaces'):
        paceline.Trainer(partial(Chase, 2), tiny(self_play=True, sharing="all"))
    assert "rating" not in trained(Chase, tiny(self_play=True, pool_share=0)).metrics
    with pytest.raises(paceline.InputError, match="pool_opponent needs a pool_share"):
        paceline.Trainer(Chase, tiny(self_play=True, pool_share=0, pool_opponent="random"))


class Skirmish(ParallelEnv):
    """`ann` falls at the first step. At the third, `bob` earns 10 and `cat` 1."""

    possible_agents = ("ann", "bob", "cat")

    def __init__(self, ending="terminated"):
        self.ending = ending

    def observation_space(self, agent):
        return Box(0, 9, (1,))

    def action_space(self, agent):
        return Discrete(2)

    def reset(self, seed=None, options=None):
        self.agents, self.steps = list(self.possible_agents), 0
        return dict.fromkeys(self.agents, np.zeros(1)), {}

    def step(self, actions):
        self.steps += 1
        over = self.steps == 3
        self.agents = [] if over else ["bob", "cat"]
        rewards = {"bob": 10, "cat": 1} if over else {"ann": -100} if self.steps == 1 else {}
        ended = {agent: agent == "ann" or (over and self.ending == "terminated") for agent in actions}
        return dict.fromkeys(actions, np.zeros(1)), rewards, ended, dict.fromkeys(actions, over), {}


@pytest.mark.parametrize(
    ("teams", "credited"),
    [
        ({}, {"ann": -100, "bob": -89, "cat": -89}),
        ({"ann": "us", "bob": "us"}, {"ann": -90, "bob": -90, "cat": 1}),
    ],
)
@pytest.mark.parametrize("ending", ["terminated", "truncated"])
def test_a_teams_reward_stays_within_it_and_reaches_the_fallen(teams, credited, ending):
    watcher, config = Watcher(), tiny(3, num_envs=1, rollout_steps=1, team_reward=True, teams=teams)
    metrics = trained(partial(Skirmish, ending), config, callbacks=[watcher]).metrics
    totals = Counter()
    for segment in watcher.segments:
        totals[segment.agent] += segment.rewards.sum()
    assert totals == credited
    assert [each.ending for each in watcher.segments if each.agent == "ann"] == ["terminated"]
    assert (metrics["team_return"], metrics["episode_return"]) == (-89, pytest.approx(-89 / 3))
    if teams:
        assert metrics["teams"]["us"] == {"episode_return": -90, "win_rate": 0}


def test_a_misspelt_member_of_a_team_is_refused():
    with pytest.raises(paceline.InputError, match=r"teams names the agent 'anne'.*'ann'"):
        trained(Skirmish, tiny(teams={"anne": "us"}))


@pytest.mark.learns
def test_a_script_may_be_frozen_or_be_the_opponent_in_evaluation(tmp_path, capsys):
    settings = {"policy_map": {"player_0": "boss"}, "frozen": {"boss": PERFECT}, "eval_every": 1}
    assert trained(NIM, tiny(**settings), tmp_path).metrics["eval_return"] == -1
    assert run_json(capsys, "eval", tmp_path)["policies"]["boss"]["mean_return"] == 1
    assert (
        trained(NIM, tiny(eval_opponent="random", eval_episodes=40, **settings)).metrics["eval_return"] > -1
    )
    metrics = trained(NIM, tiny(self_play=True, eval_every=1, eval_opponent=PERFECT)).metrics
    assert metrics["eval_win_rate"] <= 0.5


def sloppy(error_rate):
    random = np.random.default_rng(0)
    return lambda stones, mask: (
        random.choice(np.flatnonzero(mask)) if random.random() < error_rate else best_move(stones)
    )


good, fair = sloppy(0.2), sloppy(0.6)


def test_a_tournament_recovers_the_order_of_scripts(capsys):
    players = [f"{__name__}:fair", PERFECT, "random", f"{__name__}:good"]
    ratings = run_json(capsys, "tournament", *players, "--env", NIM, "--games", 400)["ratings"]
    assert list(ratings) == [players[index] for index in (1, 3, 0, 2)]
    assert ratings["random"] == {"rating": 0, "low": 0, "high": 0}


def leftmost(observation, mask):
    return mask.argmax()


def rightmost(observation, mask):
    return np.flatnonzero(mask)[-1]


def test_repeats_of_one_game_count_once(capsys):
    command = [
        "tournament",
        f"{__name__}:leftmost",
        f"{__name__}:rightmost",
        "--env",
        "classic/tictactoe-v3",
        "--games",
    ]
    few, many = (run_json(capsys, *command, games) for games in (2, 100))
    assert many["ratings"] == few["ratings"]
    assert (many["matches"][0]["wins"], many["matches"][0]["independent"]) == (50, 2)
    assert main([*command, "10"]) == 0
    assert "repeat their games, which count once" in capsys.readouterr().out


def too_many(stones):
    return 3


def test_sampling_is_named_as_unused_among_scripts(capsys):
    assert main(["tournament", "random", PERFECT, "--env", NIM, "--games", "2", "--temperature", "2"]) == 0
    assert "No player is a run" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["random", "--env", NIM], "two players or more"),
        (["random", PERFECT], "--env"),
        (["random", "no/run"], "no run folder"),
        (["random", PERFECT, "--env", "CartPole-v1"], "two agents"),
        (
            ["random", f"{__name__}:too_many", "--env", NIM],
            "The function too_many returned an invalid action",
        ),
    ],
)
def test_bad_tournaments(arguments, words, capsys):
    assert main(["tournament", *arguments]) == 2
    assert words in capsys.readouterr().err


def test_a_person_plays_and_is_asked_again_after_an_illegal_move(tmp_path, capsys, monkeypatch):
    trained("classic/tictactoe-v3", tiny(1, self_play=True), tmp_path)
    answers = iter(["9", "\x1b[2J", "", *"012345678"])
    monkeypatch.setattr("builtins.input", lambda _: next(answers))
    assert main(["play", f"{tmp_path}@easy"]) == 0
    printed = capsys.readouterr().out
    assert "  0  1  2\n  3  4  5\n  6  7  8" in printed
    assert "'9' is not a legal move" in printed
    assert "\x1b" not in printed
    assert "player_2 plays " in printed
    assert "Your return is" in printed
    assert main(["play", str(tmp_path), "--agent", "me"]) == 2
    assert main(["play", str(tmp_path), "--env", "CartPole-v1"]) == 2
    assert "turn-based" in capsys.readouterr().err


@pytest.mark.learns
def test_a_served_game_is_rated_and_can_ask_for_the_learners_seats():
    config = {"self_play": True, "roster": ["a_0", "a_1"], "pool_share": 1, "max_lag": 0}
    with served(LINE, 30, config=config) as (server, caller, spy), paceline.Client(server.url) as client:
        seen = Counter()
        for _ in range(30):
            episode = client.episode()
            (own,) = episode.learner_seats()
            seen[own] += 1
            client.steps(
                [{"episode": episode, "agent": each, "observation": [0]} for each in config["roster"]]
            )
            ends = [
                {"agent": each, "reward": float(each == own), "terminated": True} for each in config["roster"]
            ]
            client.steps([each | {"episode": episode} for each in ends])
        assert len(seen) == 2
        assert spy.update()["rating"] > 300
        assert caller.get(caller.open(training=False) + "/seats") == {"learner": []}
        cold = caller.ok(
            "/v1/act", {"observations": [[0]] * 50, "agent": "a_0", "deterministic": False, "temperature": 0}
        )
        assert len(set(cold["actions"])) == 1
        hot = [
            caller.ok(
                caller.open(training=False) + "/step", {"observation": [0], "agent": "a_0", "temperature": 9}
            )
            for _ in range(20)
        ]
        assert {each["action"] for each in hot} == {0, 1}
