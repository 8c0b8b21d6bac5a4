"""A tournament is fair whatever the order of its players and the number of seats."""

import json
from itertools import permutations

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from pettingzoo import ParallelEnv

from paceline.cli import main
from paceline.evaluation.results import Evaluation
from paceline.evaluation.tournament import games_between
from tests.games import tiny, trained


class HighCard(ParallelEnv):
    """The highest card takes all. Action 1 raises one's card, and the first seat has a head start."""

    def __init__(self, seats=3, head_start=0.2):
        self.possible_agents = [f"player_{seat}" for seat in range(seats)]
        self.head_start = head_start

    def observation_space(self, agent):
        return Box(0, 1, (1,))

    def action_space(self, agent):
        return Discrete(2)

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        self.cards = np.random.default_rng(seed).random(len(self.agents))
        return self._observations(), {}

    def step(self, actions):
        hands = self.cards + [0.3 * actions[agent] for agent in self.agents]
        hands[0] += self.head_start
        rewards = {agent: float(hand == hands.max()) for agent, hand in zip(self.agents, hands, strict=True)}
        self.agents = []
        return self._observations(), rewards, dict.fromkeys(actions, True), {}, {}

    def _observations(self):
        cards = self.cards[:, None].astype(np.float32)
        return dict(zip(self.possible_agents, cards, strict=True))


def plain(observation):
    return 0


def strong(observation):
    return 1


twin = triplet = plain
GAME = f"{__name__}:HighCard"


def standings(capsys, names, flags):
    players = [f"{__name__}:{name}" for name in names]
    assert main(["tournament", *players, "--env", GAME, *flags.split(), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("seats", [2, 3, 5])
def test_the_order_of_the_players_changes_nothing(seats, capsys):
    orders = list(permutations(["plain", "strong", "twin"]))[::2]
    first, *others = (standings(capsys, order, f"--env-arg seats={seats} --games 60") for order in orders)
    assert others == [first, first]
    assert next(iter(first["ratings"])) == f"{__name__}:strong"
    assert sum(match[name] for match in first["matches"] for name in ("wins", "draws", "losses")) == 3 * 60


@pytest.mark.parametrize("seats", [3, 5])
def test_equal_players_are_rated_alike_where_one_seat_of_many_wins(seats, capsys):
    ratings = standings(capsys, ["plain", "twin"], f"--env-arg seats={seats} --games 600")["ratings"]
    assert all(-40 < each["low"] < 0 < each["high"] < 40 for each in ratings.values())


def test_each_match_has_luck_of_its_own(capsys):
    """With the same cards in all its matches, a player's luck would count several times."""
    matches = standings(capsys, ["plain", "triplet", "twin"], "--env-arg seats=2")["matches"]
    assert len({json.dumps(match["sides"]) for match in matches}) == 3


def test_a_side_whose_games_repeat_weighs_as_much_as_the_other():
    sides = {
        "first": {"wins": 50, "draws": 0, "losses": 0, "independent": 1},
        "second": {"wins": 0, "draws": 0, "losses": 50, "independent": 50},
    }
    games = games_between("a", "b", {("a", "b"): Evaluation(0, 1, 1, 100, [], {}, {}, sides=sides)})
    assert (games.score / games.played, round(games.played)) == (0.5, 4)


def test_runs_of_different_games_need_one_for_all(tmp_path, capsys):
    runs = [str(tmp_path / name) for name in "ab"]
    for seats, run in enumerate(runs, 2):
        trained(GAME, tiny(1, env_args={"seats": seats}, self_play=True), run)
    assert main(["tournament", *runs, "--games", "4"]) == 2
    assert "different environment arguments" in capsys.readouterr().err
    assert main(["tournament", *runs, "--games", "4", "--env-arg", "seats=3"]) == 0
