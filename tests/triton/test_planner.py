import torch
from hypothesis import given
from hypothesis import strategies as st

from mxfp4._backends.base import Problem
from mxfp4._backends.triton import planner
from mxfp4._backends.triton.chips import TYPICAL
from mxfp4._core.layouts import SHUFFLED
from tests.support import FLOATS


def sizes(largest):
    return st.integers(0, largest).flatmap(lambda bits: st.integers(1, 1 << bits))


@given(sizes(18), sizes(18), sizes(12), st.sampled_from([*FLOATS, None]), st.booleans())
def test_every_chip_has_plans_that_fit_it_and_cover_the_product(m, n, blocks, dtype, quantize):
    rule = "even" if dtype and quantize else None
    problem = Problem(m, n, 32 * blocks, torch.device("cuda"), SHUFFLED, dtype, rule)
    for chip in TYPICAL.values():
        plans = planner.ranked(problem, chip)
        for plan in plans[0], plans[-1]:
            assert planner.shared_bytes(plan, problem) <= chip.shared_bytes
            tiles, slices = plan.steps(problem, chip)["gemm"].grid
            assert tiles * plan.tokens * plan.features >= m * n
            slice_values = plan.slice_steps(problem.k) * plan.depth
            assert (slices - 1) * slice_values < problem.k <= slices * slice_values


def test_a_thousand_batch_sizes_share_a_few_kernels():
    chip = TYPICAL["sm_90"]
    problems = (Problem(m, 4096, 4096, torch.device("cuda"), SHUFFLED) for m in range(1, 1025))
    kernels = {planner.ranked(p, chip)[0].steps(p, chip)["gemm"].kernel for p in problems}
    assert len(kernels) <= 13
