"""Print the tables of docs/evaluation.md: how often a comparison calls simulated contestants different.

A return depends on its episode, which all contestants share, on its training seed, and on noise of its own.
Single policies have no seed's part: they are equal as policies, and not only in their settings.
"""

import numpy as np

from paceline.evaluation.intervals import paired_intervals

# From the luck of the episode, the seed and the noise, each standard normal, to a return.
KINDS = {
    "normal": lambda episode, seed, noise: 2 * episode + 0.5 * seed + noise,
    "skewed": lambda episode, seed, noise: np.exp(episode + seed + noise),
    "0 or 1": lambda episode, seed, noise: 1.0 * (episode + 0.5 * seed + noise > 0),
    "rarely 1": lambda episode, seed, noise: 1.0 * (episode + 0.5 * seed + noise > 2.5),
    "half the seeds fail": lambda episode, seed, noise: 100 * (seed > 0) + episode + noise,
}
CASES = {
    "2 policies, 10 episodes": ((1, 1), 10),
    "2 policies": ((1, 1), 100),
    "4 policies": ((1, 1, 1, 1), 100),
    "2 folders of 2 seeds": ((2, 2), 100),
    "2 folders of 3 seeds": ((3, 3), 100),
    "2 folders of 5 seeds": ((5, 5), 100),
    "2 folders of 3 and 10 seeds": ((3, 10), 100),
    "3 folders of 3 seeds": ((3, 3, 3), 100),
    "4 folders of 3 seeds": ((3, 3, 3, 3), 100),
}
GAINS = (0.5, 1, 2, 3)


def rate(kind, seeds, episodes, repeats=10_000, gain=0.0):
    """The share of comparisons that find any difference or, with a gain, the first's over the second."""
    generator, found = np.random.default_rng(0), 0
    for _ in range(repeats):
        luck, returns = generator.normal(size=episodes), []
        for count in seeds:
            training = generator.normal(size=(count, 1)) * (count > 1)
            returns.append(KINDS[kind](luck, training, generator.normal(size=(count, episodes))))
        returns[0] += gain
        intervals = paired_intervals(returns)
        found += intervals[0, 1].low > 0 if gain else any(each.excludes_zero for each in intervals.values())
    return found / repeats


def print_table(titles, rates_of):
    print("| contestants |", " | ".join(map(str, titles)), "|")
    print("| --- " * (len(titles) + 1) + "|")
    for name, case in CASES.items():
        print(f"| {name} |", " | ".join(f"{each:.1%}" for each in rates_of(case)), "|")


if __name__ == "__main__":
    print_table(KINDS, lambda case: [rate(kind, *case) for kind in KINDS])
    print()
    print_table(GAINS, lambda case: [rate("normal", *case, repeats=2000, gain=gain) for gain in GAINS])
