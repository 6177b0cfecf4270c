"""The MI355X as a target of `mxfp4 export`."""

import torch

from mxfp4._backends.base import Problem
from mxfp4._backends.gfx950 import build, launch
from mxfp4._core.layouts import SHUFFLED
from mxfp4._tools.export.gfx950_entry import ExportedPlan
from mxfp4._tools.export.target import ExportError, Shape, Target


def _plan(shape: Shape) -> ExportedPlan:
    problem = Problem(*shape, torch.device("cuda"), SHUFFLED)
    plan = next(launch.launchable_plans(problem), None)
    if plan is None:
        raise ExportError("{}x{}x{} is too large for the gfx950 kernels".format(*shape))
    steps = [(*step.kernel, step.workgroups, step.threads) for step in plan.steps(problem)]
    return (steps, *plan.scratch(problem))


TARGET = Target("mxfp4._tools.export.gfx950_entry", build.sources, _plan, banned_words=("stream",))
