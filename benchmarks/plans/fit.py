"""Fits the cost model's constants to the timings of plans, and judges its picks. It needs no GPU.

    python benchmarks/plans/fit.py [TIMINGS.jsonl] [--worst 20]

The training steps take no part in the fit, nor do a quarter of the other kernels, by a hash of their names. The
constants that it prints go into `planner/cost.py`. The table is for those that are there now.
"""

import argparse
import zlib
from collections import Counter
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

import numpy as np
import plan_records

from treadle.abi.scale import CROWDS, scale_of
from treadle.hardware.rates import Card
from treadle.planner import ranking
from treadle.planner.cost import Costs, Outline, cycles
from treadle.planner.workload import Stretch

JITTER_MICROSECONDS = 0.5  # between two timings of one code, however short
_SMALL_MICROSECONDS = 15  # launches of about this length say little about their plans
_ERROR_OF_A_RATIO, _ERROR_OF_A_TIME, _ERROR_OF_A_CONSTANT = 0.05, 0.3, 1.0  # as logarithms: the scales of the residuals
_REGRET, _NEAR_TIE = 0.3, 0.02
_MAX_STRETCHES = 6  # the busiest of each kernel


class Timed(NamedTuple):
    """One launch in one grid."""

    record: dict
    programs: int
    us: list[float]

    @property
    def card(self):
        return plan_records.CARDS[self.record["device"]]

    @property
    def is_unseen(self):
        return self.record["program"].startswith("steps/") or zlib.crc32(self.record["kernel"].encode()) % 4 == 0


def timed_launches(records):
    return [Timed(record, int(programs), us) for record in records for programs, us in record["us"].items()]


def _padded(record):
    outside, *loops = map(Stretch._make, record["stretches"])
    loops.sort(key=lambda loop: -loop.runs * (128 * loop.steps + loop.operations))
    return [outside, *loops, *[Stretch(0)] * _MAX_STRETCHES][:_MAX_STRETCHES]


class Fit:
    """Least squares, on the logarithms of times. Most weight is on the ratios between one launch's better plans."""

    def __init__(self, launches):
        self.launch = np.array([number for number, each in enumerate(launches) for _ in each.us])
        self.us = np.concatenate([each.us for each in launches])
        self.programs = np.array([each.programs for each in launches])[self.launch]
        self.card = Card("", *np.array([each.card[1:] for each in launches])[self.launch].T)
        self.is_known = np.array([each.record["runs_are_known"] for each in launches])[self.launch]
        self.work = Stretch(*np.array([_padded(each.record) for each in launches], float)[self.launch].T)
        self.plans = Outline(*np.concatenate([each.record["plans"] for each in launches]).astype(float).T)
        best = np.array([min(each.us) for each in launches])[self.launch]
        self.starts = np.flatnonzero(np.diff(self.launch, prepend=-1))
        self.losses = np.log(np.maximum((self.us - JITTER_MICROSECONDS) / best, 1))
        of_a_kernel = Counter(each.record["kernel"] for each in launches)
        repeats = np.array([len(each.us) ** 0.5 * of_a_kernel[each.record["kernel"]] ** 0.25 for each in launches])
        self.weights = (best / self.us) ** 2 * best / (best + _SMALL_MICROSECONDS) / repeats[self.launch]

    def residuals(self, logarithms):
        modelled = cycles(self.work, self.plans, self.programs, self.card, Costs(*np.exp(logarithms)))
        errors, squares = np.log(modelled / (1000 * self.card.gigahertz) / self.us), self.weights**2
        shared = (np.bincount(self.launch, errors * squares) / np.bincount(self.launch, squares))[self.launch]
        scaled = [(errors - shared) / _ERROR_OF_A_RATIO, shared * self.is_known / _ERROR_OF_A_TIME]
        weighed = np.concatenate([part * self.weights for part in scaled])
        tempered = np.sign(weighed) * np.sqrt(2 * np.sqrt(1 + (3 * weighed) ** 2) - 2) / 3  # outliers count linearly
        return np.concatenate(
            [tempered, self._regrets(modelled) / _REGRET, (logarithms - np.log(Costs())) / _ERROR_OF_A_CONSTANT]
        )

    def _regrets(self, modelled):
        """For each launch, the root of the loss that is to be expected, if near ties are picked at random."""
        times = np.log(modelled * ranking.handicap(self.plans))
        odds = np.exp((np.minimum.reduceat(times, self.starts)[self.launch] - times) / _NEAR_TIE)
        return np.sqrt(np.bincount(self.launch, odds * self.losses) / np.bincount(self.launch, odds) + 0.01)

    def costs(self, steps=15):
        """By damped Gauss-Newton steps from today's."""
        at, nudges = np.log(Costs()), 1e-4 * np.eye(len(Costs._fields))
        for _ in range(steps):
            here = self.residuals(at)
            slopes = np.stack([(self.residuals(at + nudge) - here) / 1e-4 for nudge in nudges], axis=1)
            at = at - 0.7 * np.linalg.solve(slopes.T @ slopes + np.eye(len(at)), slopes.T @ here)
        return Costs(*np.exp(at))


def loss_of(launch):
    """The time of the model's pick over the best one's. It knows only what the planner would: the launch's scale."""
    record = launch.record
    pairs = zip(record["stretches"], record["guesses"], strict=True)
    stretches = [Stretch._make(stretch)._replace(runs=runs, trips=trips) for stretch, (runs, trips) in pairs]
    crowds = CROWDS[scale_of((launch.programs, 1, 1), launch.card.processors).crowd]
    modelled = ranking.times(stretches, record["plans"], crowds, launch.card)
    picked = np.array(launch.us)[modelled == modelled.min()].mean()  # plans that it cannot tell apart count alike
    return max((picked - JITTER_MICROSECONDS) / min(launch.us), 1)


def table(launches):
    lines = [
        "| Kernels | Launches | Plans timed | The pick's mean loss | Losses over 10% | The worst |",
        "|-" * 6 + "|",
    ]
    for name, is_unseen in ("Fitted to", False), ("Not fitted to", True):
        part = [each for each in launches if each.is_unseen == is_unseen]
        losses, timings = list(map(loss_of, part)), sum(len(each.us) for each in part)
        figures = f"{geometric_mean(losses) - 1:.1%} | {sum(loss > 1.1 for loss in losses)} | {max(losses) - 1:.0%}"
        lines.append(f"| {name} | {len(part):,} | {timings:,} | {figures} |")
    return "\n".join(lines) + "\n"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("timings", nargs="?", type=Path, default=plan_records.COMMITTED)
    parser.add_argument("--worst", type=int, default=0, help="list so many of the worst picks")
    options = parser.parse_args()
    launches = timed_launches(plan_records.read(options.timings))
    fitted = Fit([each for each in launches if not each.is_unseen]).costs()
    for name, now, new in zip(Costs._fields, Costs(), fitted, strict=True):
        print(f"{name:20}{new:10.3g}   (now {now})")
    print(f"\n{table(launches)}")
    for each in sorted(launches, key=loss_of, reverse=True)[: options.worst]:
        print(f"{loss_of(each):.2f}  {each.record['program']}, {each.record['kernel'][:40]}, {each.programs} programs")


if __name__ == "__main__":
    main()
