import torch
from hypothesis import given
from hypothesis import strategies as st

from mxfp4._backends.backward_trials import backward_call
from mxfp4._backends.gemm import FP4, Gemm
from mxfp4._backends.triton import backward_plans, planner
from mxfp4._backends.triton.chips import TYPICAL
from mxfp4._core.layouts import PLAIN, SHUFFLED
from tests.support import ALL_MODES, FLOATS


def gemm_launch(plan, gemm, chip):
    launches = plan.program(gemm, chip).launches
    return next(launch for launch in launches if launch.kernel.name == "gemm")


def sizes(largest):
    return st.integers(0, largest).flatmap(lambda bits: st.integers(1, 1 << bits))


@given(sizes(18), sizes(18), sizes(12), st.sampled_from([*FLOATS, FP4]), st.sampled_from(ALL_MODES))
def test_every_chip_has_plans_that_fit_it_and_cover_the_product(m, n, blocks, dtype, mode):
    gemm = Gemm.dense(m, n, 32 * blocks, torch.device("cuda"), SHUFFLED, dtype, mode)
    for chip in TYPICAL.values():
        plans = planner.ranked(gemm, chip)
        for plan in plans[0], plans[-1]:
            assert planner.shared_bytes(plan, gemm) <= chip.shared_bytes
            tiles, splits = gemm_launch(plan, gemm, chip).grid[:2]
            assert tiles * plan.tokens * plan.features >= m * n
            split_values = plan.split_k_tiles(gemm.k) * plan.tile_k
            assert (splits - 1) * split_values < gemm.k <= splits * split_values


def test_a_thousand_batch_sizes_share_a_few_kernels():
    chip = TYPICAL["sm_90"]
    gemms = (Gemm.dense(m, 4096, 4096, torch.device("cuda"), SHUFFLED) for m in range(1, 1025))
    kernels = {gemm_launch(planner.ranked(gemm, chip)[0], gemm, chip).kernel for gemm in gemms}
    assert len(kernels) <= 13


@given(sizes(16), sizes(9), sizes(16), sizes(10), st.sampled_from(FLOATS), st.sampled_from(FLOATS))
def test_every_chip_has_a_backward_kernel_for_any_call(m, groups, n, blocks, dtype, out_dtype):
    for shape, layout in ((1, n, 32 * blocks), PLAIN), ((groups, 32 * n, 32 * blocks), SHUFFLED):
        call = backward_call(torch.device("cuda"), m, shape, layout, dtype, out_dtype)
        for chip in TYPICAL.values():
            assert any(hasattr(plan, "tiles") for plan in backward_plans.ranked(call, chip))


def test_a_thousand_batch_sizes_share_a_few_backward_kernels():
    chip, kernels = TYPICAL["sm_90"], set()
    for m in range(1, 1025):
        call = backward_call(torch.device("cuda"), m, (1, 4096, 4096), SHUFFLED)
        if hasattr(plan := next(backward_plans.ranked(call, chip)), "tiles"):
            kernels.add(plan.program(call, chip).kernels[0])
    assert 0 < len(kernels) <= 8
