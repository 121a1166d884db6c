"""Medians, spreads and ratios, as the benchmarks print them. It imports only what a worker has."""

import statistics
from collections.abc import Mapping, Sequence

Rounds = Mapping[str, Sequence[float]]


def spread(values: Sequence[float], style: str = ",.0f") -> str:
    return f"{statistics.median(values):{style}} ({min(values):{style}} to {max(values):{style}})"


def fastest(speeds: Rounds, prefix: str) -> str | None:
    """Of those whose name starts so, the one with the highest median."""
    names = [name for name in speeds if name.startswith(prefix)]
    return max(names, key=lambda name: statistics.median(speeds[name]), default=None)


def judge(speeds: Rounds, ours: str | None, theirs: str | None, least: float | None) -> bool:
    """Print the ratio of the two, round by round. Returns whether it misses its target."""
    if ours not in speeds or theirs not in speeds:
        return False
    ratios = [a / b for a, b in zip(speeds[str(ours)], speeds[str(theirs)], strict=True)]
    missed = least is not None and statistics.median(ratios) < least
    target = f"; the target is {least:g}{': MISSED' * missed}" if least else ""
    print(f"  {ours} ÷ {theirs}: {spread(ratios, '.2f')}{target}", flush=True)
    return missed


def print_speeds(
    speeds: Rounds, flops: float, peak: float, memory: Mapping[str, int], unit: str = "images"
) -> None:
    """`flops` are those of one `unit`, and `peak` is the machine's in a second."""
    print(f"  {'':<24}{unit + '/s: median (range)':<30}{'of peak':<9}{'memory' * bool(memory)}")
    for name, rates in speeds.items():
        style = ",.0f" if min(rates) >= 100 else ".1f"
        share = f"{statistics.median(rates) * flops / peak:.0%}"
        held = f"{memory[name] / 1e6:,.0f} MB" if name in memory else ""
        print(f"  {name:<24}{spread(rates, style):<30}{share:<9}{held}", flush=True)
