"""The H100 as a target of `mxfp4 export`."""

import torch

from mxfp4._backends.base import Problem
from mxfp4._backends.hopper import build, planner
from mxfp4._backends.hopper.costs import H100_SMS
from mxfp4._core.layouts import SHUFFLED
from mxfp4._tools.export.hopper_entry import ExportedPlan
from mxfp4._tools.export.target import Shape, Target


def _plan(shape: Shape) -> ExportedPlan:
    problem = Problem(*shape, torch.device("cuda"), SHUFFLED)
    plan = planner.choose(problem, H100_SMS)
    steps = [
        (s.kernel.name, s.kernel.options, s.grid, s.threads, s.shared_bytes, s.cluster_blocks)
        for s in plan.steps(problem)
    ]
    return steps, plan.scratch_bytes(problem)


TARGET = Target("mxfp4._tools.export.hopper_entry", build.sources, _plan)
