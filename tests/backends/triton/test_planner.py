import torch
from hypothesis import given
from hypothesis import strategies as st

from mxfp4._backends.gemm import FP4, Gemm
from mxfp4._backends.triton import planner
from mxfp4._backends.triton.chips import TYPICAL
from mxfp4._core.layouts import SHUFFLED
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
