"""Refits the Hopper planner's cost model, which a change to the kernels may call for.

`measure` times candidate plans on an H100, and `fit` then needs no GPU.
"""

import argparse
import csv
import json
import random
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import astuple
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from scipy.optimize import least_squares

import mxfp4
from mxfp4._backends import BACKENDS
from mxfp4._backends.call import Call
from mxfp4._backends.gemm import Gemm
from mxfp4._backends.hopper import planner
from mxfp4._backends.hopper.costs import COSTS, COSTS_FILE, H100_SMS, Costs, estimate
from mxfp4._backends.hopper.plans import PersistentPlan, SplitKPlan, StreamKPlan, TiledPlan
from mxfp4._core.accuracy import excess_error, tolerance
from mxfp4._core.errors import RejectedBuildError
from mxfp4._runtime.builders import fill_cache
from mxfp4._tools.bench import clocks
from mxfp4._tools.bench.suites import Shape

TIMES_FILE = Path(__file__).with_name("hopper_times.csv")
COLUMNS = "m", "n", "k", "graph_us", "in_model_us", "kind", "fields"
PLAN_KINDS = {kind.__name__: kind for kind in (SplitKPlan, PersistentPlan, StreamKPlan)}

# The batch sizes to time for each weight (N, K).
SHAPES = {
    (2880, 512): (4, 32, 256),
    (4096, 512): (32, 96),
    (2112, 7168): (4, 16, 64, 288),
    (7168, 2048): (2, 16, 64, 160, 544),
    (3072, 1536): (8, 48, 256, 1104),
    (8192, 8192): (1, 16, 64, 256),
    (28672, 8192): (1, 16),
    (6144, 4096): (1, 32, 96, 160, 288, 544),
    (4096, 4096): (8, 96, 160, 288, 1104),
    (4096, 14336): (1, 32, 96, 288),
    (1280, 8192): (2, 32, 96, 160, 544, 2208),
    (8192, 1024): (4, 96, 160, 544, 2208),
    (5120, 2880): (16, 96, 160, 288, 1104),
    (14336, 5120): (4, 48, 96, 160),
    (5120, 25600): (96, 160, 288, 1104),
    (10240, 5120): (96, 160, 288, 544, 1104),
    (5120, 8192): (128, 288, 2208),
    (28672, 4096): (128, 544),
    (3584, 18944): (128, 544, 1104),
}
# Of each kind of plan, the most promising are timed, and a few from further down.
PROMISING, OUTSIDERS, OUTSIDERS_FROM = 5, 2, 20
REPLAYS = 3

# Only the order of a shape's plans matters, so most of the error that they share is forgiven.
FORGIVEN = 0.8
NOISE = 0.03  # larger errors count linearly
PULL_TO_CURRENT = 0.1  # holds constants that the times do not determine

Times = dict[Shape, dict[TiledPlan, float]]
Constants = TypeVar("Constants", bound=tuple[float, ...])
# Of a plan, given a key of the times and the constants.
Estimator = Callable[[Any, Any, Constants], float]


def entrants() -> Iterator[tuple[Gemm, list[TiledPlan]]]:
    generator = random.Random(0)
    for (n, k), batches in SHAPES.items():
        for m in batches:
            for mode in "mxfp4", "unquantized":
                gemm = Gemm.dense(m, n, k, torch.device("cuda", 0), activations=mode)
                ranked, plans = list(planner.ranked(gemm, H100_SMS)), []
                for kind in PLAN_KINDS.values():
                    own = [plan for plan in ranked if type(plan) is kind]
                    outsiders = own[PROMISING:OUTSIDERS_FROM]
                    plans += own[:PROMISING]
                    plans += generator.sample(outsiders, min(OUTSIDERS, len(outsiders)))
                yield gemm, plans


def timed(gemm: Gemm, plans: list[TiledPlan]) -> Iterator[tuple[TiledPlan, float, float]]:
    x, w = (torch.randn(rows, gemm.k, device=gemm.device).bfloat16() for rows in (gemm.m, gemm.n))
    weight, out = mxfp4.quantize(w), x.new_empty(gemm.m, gemm.n)
    weights = [mxfp4.pack(weight) for _ in range(clocks.copies_needed(weight.nbytes))]
    expected = mxfp4.linear(
        x, weight, activations=gemm.x.format, out_dtype=torch.float32, backend="reference"
    )
    for plan in plans:
        try:
            run = BACKENDS["hopper"].prepare(Call(gemm), plan)
        except RejectedBuildError:
            continue
        products = [lambda x, run=run, w=w: run((x, w._codes, w._scales), out) for w in weights]
        out.fill_(torch.nan)
        graph = clocks.graph([partial(product, x) for product in products], REPLAYS)
        if not excess_error(out, expected) <= tolerance(gemm.x.format, out.dtype):
            raise SystemExit(f"{plan} is wrong for {gemm}")
        yield plan, graph, clocks.in_model(products, x, REPLAYS)


def measure(path: Path) -> None:
    work = list(entrants())
    fill_cache(k for gemm, plans in work for plan in plans for k in plan.program(gemm).kernels)
    with path.open("w", newline="", buffering=1) as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(COLUMNS)
        for gemm, plans in work:
            for plan, *times in timed(gemm, plans):
                described = type(plan).__name__, " ".join(str(int(f)) for f in astuple(plan))
                writer.writerow((gemm.m, gemm.n, gemm.k, *(f"{t:.2f}" for t in times), *described))


def read_times(path: Path, value_bytes: int) -> Times:
    """The geometric mean of the two clocks, since a plan should do well on both."""
    times: Times = defaultdict(dict)
    with path.open(newline="") as file:
        for row in csv.DictReader(file):
            plan = PLAN_KINDS[row["kind"]](*map(int, row["fields"].split()))
            if plan.value_bytes == value_bytes:
                shape = int(row["m"]), int(row["n"]), int(row["k"])
                times[shape][plan] = (float(row["graph_us"]) * float(row["in_model_us"])) ** 0.5
    return times


def on_h100(plan: TiledPlan, shape: Shape, costs: Costs) -> float:
    return estimate(plan, *shape, H100_SMS, costs)


def regret(
    times: Mapping[Any, dict[Any, float]], costs: Constants, expect: Estimator[Constants]
) -> float:
    """The geometric mean of how much slower the expected best plan was than the best."""
    ratios = [
        by_plan[min(by_plan, key=lambda plan: expect(plan, shape, costs))] / min(by_plan.values())
        for shape, by_plan in times.items()
    ]
    return float(np.exp(np.mean(np.log(ratios))))


def fitted(
    times: Mapping[Any, dict[Any, float]], current: Constants, expect: Estimator[Constants]
) -> Constants:
    kind: Callable[..., Constants] = type(current)

    def scaled(log_factors: np.ndarray) -> Constants:
        return kind(*(np.exp(log_factors) * current).tolist())

    def residuals(log_factors: np.ndarray) -> np.ndarray:
        costs, parts = scaled(log_factors), [PULL_TO_CURRENT * log_factors]
        for shape, by_plan in times.items():
            measured = np.array(list(by_plan.values()))
            errors = np.log([expect(plan, shape, costs) for plan in by_plan] / measured)
            weights = (measured.min() / measured) ** 4  # plans that might win count most
            parts.append(weights * (errors - FORGIVEN * np.average(errors, weights=weights)))
        return np.concatenate(parts)

    solution = least_squares(residuals, np.zeros(len(current)), loss="soft_l1", f_scale=NOISE)
    return kind(*(float(f"{value:.3g}") for value in scaled(solution.x)))


def fit(path: Path) -> None:
    constants = {}
    for value_bytes, current in COSTS.items():
        times = read_times(path, value_bytes)
        costs = fitted(times, current, on_h100)
        constants[value_bytes] = costs._asdict()
        print(
            f"{8 * value_bytes}-bit tiles, {len(times)} shapes: the choice takes "
            f"{regret(times, costs, on_h100):.3f} times the best plan's time, and took "
            f"{regret(times, current, on_h100):.3f}"
        )
    COSTS_FILE.write_text(json.dumps(constants, indent=2) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=("measure", "fit"))
    parser.add_argument("times", nargs="?", type=Path, default=TIMES_FILE)
    arguments = parser.parse_args()
    if arguments.step == "fit":
        fit(arguments.times)
    elif not torch.cuda.is_available() or BACKENDS["hopper"].refusal(torch.device("cuda")):
        parser.error("measuring needs an H100")
    else:
        measure(arguments.times)


if __name__ == "__main__":
    main()
