"""Print the tables of docs/evaluation.md: how often intervals and verdicts are right on simulated returns.

A return depends on its episode, which all contestants share, on its training seed, and on noise of its own.
A single policy has no seed's part, and the mean return that the seeds have on average.
"""

import numpy as np

from paceline import Config
from paceline.algorithms.league import DRIFT, LEARNER, League
from paceline.evaluation.comparison import paired_intervals
from paceline.ratings import Games, Ratings
from paceline.runs.estimates import mean_interval


def exponential(generator, size):
    return generator.exponential(size=size) - 1


def normal(generator, size):
    return generator.normal(size=size)


def coin(generator, size):
    return generator.choice([-1, 1], size)


# How the luck of a seed is drawn, how that of an episode is, and the return that follows. All have mean 0.
KINDS = {
    "normal": (normal, normal, lambda episode, seed, noise: 2 * episode + 0.5 * seed + noise),
    "skewed": (exponential, exponential, lambda episode, seed, noise: episode + seed + noise),
    "0 or 1": (normal, normal, lambda episode, seed, noise: (episode + 0.5 * seed + noise > 0) - 0.5),
    "half the seeds fail": (coin, normal, lambda episode, seed, noise: 50 * seed + episode + noise),
}
SEEDS = (2, 3, 5, 6, 10)
CASES = {
    "2 policies, 10 episodes": ((1, 1), 10),
    "2 policies": ((1, 1), 100),
    "5 policies": ((1,) * 5, 100),
    "2 seeds against 2": ((2, 2), 100),
    "3 seeds against 3": ((3, 3), 100),
    "3 seeds against 3, 10 episodes": ((3, 3), 10),
    "5 seeds against 5": ((5, 5), 100),
    "10 seeds against 10": ((10, 10), 100),
    "2 seeds against 10": ((2, 10), 100),
    "5 seeds against a policy": ((5, 1), 100),
    "6 seeds against a policy": ((6, 1), 100),
    "10 seeds against a policy": ((10, 1), 100),
    "5 folders of 3 seeds": ((3,) * 5, 100),
    "5 folders of 4 seeds": ((4,) * 5, 100),
}
GAINS = (0.5, 1, 2, 3)


def returns_of(kind, seeds, luck, generator):
    """[seeds, episodes] returns, on episodes with this luck."""
    draw_seed, draw_episode, combine = KINDS[kind]
    training = draw_seed(generator, (seeds, 1)) if seeds > 1 else 0
    return combine(luck, training, draw_episode(generator, (seeds, len(luck))))


def comparisons(kind, seeds, episodes, repeats, gain=0.0):
    """The intervals of each comparison, in which the first contestant is better by `gain`."""
    generator = np.random.default_rng(0)
    for _ in range(repeats):
        luck = KINDS[kind][1](generator, episodes)
        first, *others = (returns_of(kind, count, luck, generator) for count in seeds)
        yield list(paired_intervals([first + gain, *others]).values())


def rate(kind, seeds, episodes, repeats=2000, gain=0.0):
    """The share of comparisons that find any difference or, with a gain, the first's over the second."""
    return np.mean(
        [
            intervals[0].low > 0 if gain else any(interval.excludes_zero for interval in intervals)
            for intervals in comparisons(kind, seeds, episodes, repeats, gain)
        ]
    )


def comparison_coverage(kind, seeds, episodes, repeats=2000, gain=1.0):
    """The share of the intervals that hold a true gain. None if no interval is given."""
    held = [
        interval.low <= gain <= interval.high
        for intervals in comparisons(kind, seeds, episodes, repeats, gain)
        for interval in intervals
        if not interval.lacks
    ]
    return np.mean(held) if held else None


def report_coverage(kind, seeds, episodes=10, repeats=10_000):
    """The share of a report's intervals that hold the true mean. Each seed has episodes of its own."""
    generator, (draw_seed, draw_episode, combine) = np.random.default_rng(0), KINDS[kind]
    luck, noise = draw_episode(generator, (2, seeds, repeats, episodes))
    _, low, high = mean_interval(combine(luck, draw_seed(generator, (seeds, repeats, 1)), noise).mean(axis=2))
    return np.mean(((low <= 0) & (high >= 0))[~np.isnan(low)])


def expected_score(lead):
    return 1 / (1 + 10 ** (-np.asarray(lead) / 400))


def tournament_coverage(strengths, games, repeats=1000):
    """The share of a tournament's intervals that hold the true rating. The first player is the anchor."""
    generator, names, held = np.random.default_rng(0), [str(each) for each in range(len(strengths))], []
    pairs = [(i, j) for i in range(len(names)) for j in range(i)]
    for _ in range(repeats):
        wins = generator.binomial(games, expected_score([strengths[i] - strengths[j] for i, j in pairs]))
        ratings = Ratings.unknown(names).with_games(
            Games(names[i], names[j], won, games) for (i, j), won in zip(pairs, wins, strict=True)
        )
        for name, strength in zip(names[1:], strengths[1:], strict=True):
            held.append(ratings.of(name, "0").low <= strength <= ratings.of(name, "0").high)
    return np.mean(held)


def league_coverage(gain, updates, games, repeats=100):
    """The share of a league's intervals that hold the rating of a learner, which gains most at first."""
    generator, config, held = np.random.default_rng(0), Config(self_play=True), []
    for _ in range(repeats):
        league, versions = League.new(config), [0] * config.pool_size
        strengths = dict.fromkeys(league.slots, 0.0)
        for version in range(1, updates + 1):
            strength = gain * (1 - np.exp(-4 * version / updates))
            scores = expected_score([strength - strengths[slot] for slot in league.slots])
            weights = (1 - scores) ** 2 + 0.02
            played = generator.multinomial(games, weights / weights.sum())
            results = zip(league.slots, generator.binomial(played, scores), played, strict=True)
            ratings = league.ratings.with_drift(LEARNER, DRIFT).with_games(
                Games(LEARNER, str(slot), won, count) for slot, won, count in results
            )
            league = League(ratings, league.random)
            held.append(league.rating().low <= strength <= league.rating().high)
            if version % config.pool_every == 0:
                slot = league.slot_for(version, versions)
                league, versions[slot], strengths[slot] = league.with_snapshot(slot), version, strength
    return np.mean(held)


def print_table(corner, titles, rows):
    print(f"| {corner} |", " | ".join(map(str, titles)), "|")
    print("| --- " * (len(titles) + 1) + "|")
    for name, rates in rows:
        print(f"| {name} |", " | ".join("none" if each is None else f"{each:.1%}" for each in rates), "|")
    print(flush=True)


def main():
    cases = CASES.items()
    print_table("report, seeds", KINDS, ((n, [report_coverage(kind, n) for kind in KINDS]) for n in SEEDS))
    for corner, measure in (("false verdicts", rate), ("coverage", comparison_coverage)):
        print_table(corner, KINDS, ((name, [measure(kind, *case) for kind in KINDS]) for name, case in cases))
    found = ((name, [rate("normal", *case, 500, gain) for gain in GAINS]) for name, case in cases)
    print_table("gains found", GAINS, found)
    fields, games = [(0, 0), (0, 400), (0, 100, 300, 800)], (2, 10, 100)
    print_table(
        "tournament", games, ((each, [tournament_coverage(each, n) for n in games]) for each in fields)
    )
    runs, games = [(0, 40), (500, 12), (800, 40), (1500, 200)], (5, 20, 200)
    print_table("league", games, ((each, [league_coverage(*each, n, 30) for n in games]) for each in runs))


if __name__ == "__main__":
    main()
