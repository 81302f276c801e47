"""Compare two models' outcomes on the same tasks."""

import math
from statistics import NormalDist


def describe(outcomes: list[bool]) -> str:
    successes = sum(outcomes)
    count = len(outcomes)
    low, high = wilson_interval(successes, count)
    return f"{successes} of {count}, {successes / count:.1%} (95% interval {low:.1%} to {high:.1%})"


def describe_change(base: list[bool], adapter: list[bool]) -> str:
    pairs = list(zip(base, adapter, strict=True))
    gained = pairs.count((False, True))
    lost = pairs.count((True, False))
    return f"{gained} gained and {lost} lost, p = {mcnemar_p(gained, lost):.2g} by McNemar's exact test"


def wilson_interval(successes: int, count: int) -> tuple[float, float]:
    z = NormalDist().inv_cdf(0.975)
    center = (successes + z**2 / 2) / (count + z**2)
    radius = z * math.sqrt(successes * (count - successes) / count + z**2 / 4) / (count + z**2)
    return max(0.0, center - radius), min(1.0, center + radius)


def mcnemar_p(gained: int, lost: int) -> float:
    """The two-sided chance of so uneven a split, if the models were equally good."""
    changed = gained + lost
    tail = sum(math.comb(changed, count) for count in range(min(gained, lost) + 1))
    return min(1.0, 2 * tail / (1 << changed))
