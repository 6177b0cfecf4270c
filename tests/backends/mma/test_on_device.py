"""Every tiling and schedule of the `mma` back end, on any GPU that it takes."""

import itertools

import pytest
import torch

import mxfp4
from mxfp4._backends import BACKENDS, trials
from mxfp4._backends.call import WEIGHT_OPERANDS, Call
from mxfp4._backends.gemm import Gemm
from mxfp4._backends.mma import chips, expert_planner, planner
from mxfp4._backends.mma.plans import SortedPlan, TiledPlan, UnsortedPlan
from mxfp4._backends.mma.rows import least_bits
from mxfp4._backends.mma.tiling import Tiling
from mxfp4._backends.nvidia import sorted_experts
from mxfp4._core.experts import ExpertWeights, Stack
from mxfp4._core.gates import SwiGLU
from mxfp4._core.rotation import HADAMARD
from tests.backends.fused import expected_of, fused, operands_for
from tests.backends.mma import as_if
from tests.support import (
    CONTRACT,
    TOLERANCES,
    Target,
    answer,
    assert_right,
    operands_of,
    relative_error,
    values_of,
    with_outliers,
)

BACKEND, MMA, GPU = BACKENDS["mma"], Target("mma", "cuda"), torch.device("cuda", 0)
pytestmark = pytest.mark.skipif(
    not torch.cuda.is_available() or bool(BACKEND.refusal(GPU)), reason="needs an NVIDIA GPU"
)

BF16, FP16 = torch.bfloat16, torch.float16
# Plain rows of either type, and staged ones.
INPUTS = [(BF16, "unquantized"), (FP16, "unquantized"), (BF16, "mxfp4")]
FOUR_WARP_TILES = Tiling(32, 4, 2, 2, 2, 1)


def name_of(value):
    return "-".join(map(str, vars(value).values())) if isinstance(value, Tiling) else None


def runner(plan, call, backend=BACKEND):
    """Its output is followed by rows that must stay as they are."""
    tilings = [field for field in vars(plan).values() if isinstance(field, Tiling)]
    if not all(tiling.fits(backend.chip(GPU)) for tiling in tilings):
        pytest.skip("needs more shared memory")
    run, (m, n) = backend.prepare_unchecked(call, plan), call.out_shape

    def result(operands):
        out = torch.full((m + 128, n), torch.nan, dtype=call.out_dtype, device=GPU)
        run(operands, out[:m])
        assert out[m:].isnan().all()
        return out[:m]

    return result


def dense(m, n, k, dtype=BF16, mode="unquantized", **options):
    options = {"out_dtype": torch.float32} | options
    return Call(Gemm.dense(m, n, k, GPU, x_dtype=dtype, activations=mode, **options))


# For six tiles: whole, split evenly, and shared unevenly after a wave or with none before.
WAVES = (6, 1), (18, 3), (4, 4), (10, 8)


@pytest.mark.parametrize(("dtype", "mode"), INPUTS)
@pytest.mark.parametrize("tiling", [*planner.TILINGS, FOUR_WARP_TILES], ids=name_of)
def test_each_tiling_meets_the_contract(tiling, dtype, mode):
    m, n, k = 2 * tiling.tokens - 1, 2 * tiling.features + 5, 3232
    call = dense(m, n, k, dtype, mode, bias_dtype=dtype)
    runs = [runner(TiledPlan(tiling, *wave), call) for wave in WAVES]
    for case in CONTRACT if dtype == BF16 else ("normal", "outliers", "wide-w"):
        x, w = CONTRACT[case](MMA.randn(m, k, dtype=dtype), MMA.randn(n, k))
        weight, bias = mxfp4.pack(MMA.quantize(w)), MMA.randn(n, dtype=dtype)
        expected = answer(x, weight, bias, mode)
        for run in runs:
            assert relative_error(run(operands_of(x, weight, bias)), expected) <= 1e-4, case


def narrowed(tiling, call):
    chip = BACKEND.chip(GPU)
    if (bits := least_bits(call.first, chip)) == 16:
        pytest.skip("needs narrow cores; try --as-if")
    return tiling.narrowed(bits, chip)


def assert_ragged_right(tiling, dtype, mode, backend=BACKEND):
    """K goes just once round the rings, since `racecheck` follows every byte."""
    m, n = 2 * tiling.tokens - 1, 2 * tiling.features + 5
    k = 128 * tiling.teams * tiling.stages + 32
    call = dense(m, n, k, dtype, mode, bias_dtype=dtype, out_dtype=dtype)
    x, w, bias = (
        with_outliers(MMA.randn(m, k, dtype=dtype)),
        MMA.randn(n, k),
        MMA.randn(n, dtype=dtype),
    )
    # One token and one feature then take the slow way, where the cores have one.
    wide_x, wide_w = x.clone(), w.clone()
    wide_x[-2, 32:64] *= 2.0**-30
    wide_w[-3, -64:-32] *= 2.0**-30
    wide_w[-3, 32:64] *= 2.0**6
    for inputs, weights, wave in (x, w, WAVES[2]), (wide_x, wide_w, WAVES[3]):
        weight, run = (
            mxfp4.pack(MMA.quantize(weights)),
            runner(TiledPlan(tiling, *wave), call, backend),
        )
        expected = answer(inputs, weight, bias, mode)
        assert_right(run(operands_of(inputs, weight, bias)), expected, TOLERANCES[mode])


@pytest.mark.parametrize("tiling", planner.TILINGS, ids=name_of)
@pytest.mark.parametrize(("dtype", "mode"), INPUTS)
def test_each_tiling_on_ragged_shapes(tiling, dtype, mode):
    assert_ragged_right(tiling, dtype, mode)


@pytest.mark.parametrize("mode", ["fp8", "mxfp4"])
@pytest.mark.parametrize(
    "tiling", [each for each in planner.TILINGS if each.tokens > 8], ids=name_of
)
def test_each_narrow_tiling_on_ragged_shapes(tiling, mode):
    assert_ragged_right(narrowed(tiling, dense(1, 32, 32, mode=mode, out_dtype=BF16)), BF16, mode)


@pytest.mark.parametrize(
    ("tiling", "dtype", "mode"),
    [
        (Tiling(4, 1, 1, 8, 2, 4), BF16, "unquantized"),
        (Tiling(8, 2, 2, 2, 3, 4), BF16, "unquantized"),
        (Tiling(8, 2, 1, 8, 2, 2), FP16, "unquantized"),
        (FOUR_WARP_TILES, BF16, "unquantized"),
        (Tiling(24, 2, 2, 2, 2, 3), BF16, "fp8"),
        (Tiling(80, 2, 4, 1, 2, 2), BF16, "mxfp4"),
    ],
    ids=name_of,
)
def test_a_norm_a_gate_and_a_residual_on_ragged_shapes(tiling, dtype, mode):
    m = tiling.tokens - 1 if tiling.tokens == 8 else 2 * tiling.tokens - 1
    plain = dense(m, 2 * tiling.features + 5, 2208, dtype, mode, bias_dtype=dtype, out_dtype=dtype)
    chip, call = BACKEND.chip(GPU), Call(fused(plain.first, "norm gate residual"))
    if (bits := least_bits(call.first, chip)) < 16:
        tiling = tiling.narrowed(bits, chip)
    for is_wide, wave in (False, WAVES[2]), (True, WAVES[3]):
        operands = operands_for(call, is_wide)
        result = runner(TiledPlan(tiling, *wave), call)(list(operands.values()))
        assert_right(result, expected_of(call, operands), 3 * TOLERANCES[mode])


@pytest.mark.parametrize(
    ("dtype", "mode", "rotation", "gain_dtype"),
    [
        (BF16, "unquantized", None, BF16),
        (BF16, "unquantized", None, torch.float32),
        (FP16, "unquantized", None, FP16),
        (BF16, "unquantized", HADAMARD, None),
        (BF16, "fp8", None, None),
        (BF16, "fp8", None, BF16),
        (BF16, "mxfp4", None, None),
        (FP16, "mxfp4", None, None),
        (BF16, "mxfp4", HADAMARD, BF16),
        (FP16, "fp8", HADAMARD, None),
    ],
)
@pytest.mark.parametrize(
    "tiling", [Tiling(4, 1, 1, 8, 2, 4), Tiling(8, 2, 2, 2, 3, 4)], ids=name_of
)
def test_the_main_loop_prepares_ragged_rows_itself(tiling, dtype, mode, rotation, gain_dtype):
    m, n = tiling.tokens - 1, 4 * tiling.features + 5
    call = dense(m, n, 2208, dtype, mode, rotation=rotation, out_dtype=dtype)
    if gain_dtype:
        call = Call(fused(call.first, "norm gate residual", gain_dtype))
    operands = operands_for(call, is_wide=True)
    if not gain_dtype:
        operands["x"] = with_outliers(MMA.randn(m, 2208, dtype=dtype))
    expected = expected_of(call, operands)
    for wave in WAVES[2:]:
        plan = TiledPlan(tiling, *wave, has_late_rows=True)
        assert len(BACKEND.kernels(call, plan)) == 1
        assert_right(runner(plan, call)(list(operands.values())), expected, 3 * TOLERANCES[mode])


@pytest.mark.parametrize("mode", ["fp8", "mxfp4"])
def test_an_h100s_own_fp8_instruction_has_the_layout_of_the_model(mode):
    if chips.architecture_of(GPU) != "sm_90":
        pytest.skip("needs an H100")
    backend = as_if.AsIf("sm_89", has_models=False)
    assert_ragged_right(
        Tiling(32, 2, 2, 2, 2, 1).narrowed(8, backend.chip(GPU)), BF16, mode, backend
    )


@pytest.mark.parametrize("mode", ["fp8", "mxfp4"])
def test_every_code_is_exact_on_narrow_cores_at_every_scale_and_gap(mode):
    """A row's three blocks lie up to 20 powers of two apart, beside padding that holds NaN."""
    first = torch.arange(3, 253).repeat_interleave(21)
    scales = torch.stack([first, first - torch.arange(len(first)) % 21, first], 1).clamp(min=3)
    codes = torch.randint(256, (len(scales), 48), dtype=torch.uint8).cuda()
    weight = mxfp4.pack(mxfp4.MXFP4Tensor(codes, scales.byte().cuda()))
    x, call = (
        torch.eye(96, dtype=BF16, device=GPU),
        dense(96, len(scales), 96, mode=mode, out_dtype=BF16),
    )
    x, codes, scales = operands_of(x, weight)
    run = runner(TiledPlan(narrowed(Tiling(32, 2, 4, 1, 2, 1), call), 1, 1), call)
    result = run((x, codes, scales.where(scales > 0, 255)))
    assert torch.equal(result.double(), values_of(weight).T)


@pytest.mark.parametrize(("dtype", "mode"), INPUTS)
@pytest.mark.parametrize("tiling", [Tiling(8, 1, 1, 8, 2, 1), Tiling(32, 2, 1, 1, 2, 1)])
def test_every_code_is_exact_under_every_scale(tiling, dtype, mode):
    """Each warp's rows have one scale, so that the quick way is tried right up to its limits."""
    scales = torch.arange(3, 253, dtype=torch.uint8).repeat_interleave(32)[:, None]
    codes = torch.randint(256, (len(scales), 16), dtype=torch.uint8)
    weight = mxfp4.pack(mxfp4.MXFP4Tensor(codes.cuda(), scales.cuda()))
    x = torch.eye(32, dtype=dtype, device=GPU)
    run = runner(TiledPlan(tiling, 1, 1), dense(32, len(scales), 32, dtype, mode))
    assert torch.equal(run(operands_of(x, weight)).double(), values_of(weight).T)


def test_fp8_rounding_without_the_instruction_is_exact_for_every_value():
    values = torch.arange(1 << 15, dtype=torch.int16).view(BF16)
    values = torch.cat([values, -values])[None].cuda()
    x = values[values.abs() <= 448].view(-1, 1).repeat(1, 32)
    x[:, 1] = 448
    weight = mxfp4.pack(MMA.quantize(torch.eye(32)))
    rounded = MMA.linear(x, weight, activations="fp8", out_dtype=torch.float32)
    assert torch.equal(rounded, x.to(torch.float8_e4m3fn).float())


@pytest.mark.parametrize("mode", TOLERANCES)
def test_the_planners_choices_are_right_for_a_large_weight(mode):
    weight, x = MMA.weight(2880, 4096), MMA.randn(600, 4096)
    expected = answer(x, weight, activations=mode)
    for m in 1, 24, 100, 600:
        assert_right(MMA.linear(x[:m], weight, activations=mode), expected[:m], TOLERANCES[mode])


def test_shared_tiles_take_no_sums_from_an_earlier_call_or_another_stream():
    """The grid is also far larger than the GPU holds, so CTAs wait for others that have ended."""
    call, weight = dense(200, 4096, 2048), MMA.weight(4096, 2048)
    plan = TiledPlan(Tiling(16, 2, 2, 2, 3, 3), 3000, 8)
    run, inputs = BACKEND.prepare_unchecked(call, plan), [MMA.randn(200, 2048) for _ in range(3)]
    firsts = [runner(plan, call)(operands_of(x, weight)) for x in inputs]
    for x, first in zip(inputs, firsts, strict=True):
        assert_right(first, answer(x, weight, activations="unquantized"))
    outs, streams = firsts[0].new_empty(60, 200, 4096), [torch.cuda.Stream() for _ in range(2)]
    torch.cuda.synchronize()
    for index, out in enumerate(outs):
        with torch.cuda.stream(streams[index % 2]):
            run(operands_of(inputs[index % 3], weight), out)
    torch.cuda.synchronize()
    assert all(map(torch.equal, outs, itertools.cycle(firsts)))


def experts(tokens, top_k, dtype, mode):
    bias = torch.empty(0, dtype=dtype, device="meta")
    gate_up, down = (
        Stack(bias, bias, bias, (5, *s), "shuffled", None) for s in [(320, 416), (416, 160)]
    )
    weights = ExpertWeights(gate_up, down, False, SwiGLU(alpha=1.702, limit=1.5, up_offset=1.0))
    return Call.experts(weights, GPU, tokens, top_k, dtype, mode)


def assert_experts_right(plan, call, has_wide_rows=False):
    generator = torch.Generator(GPU).manual_seed(0)
    operands = trials.random_operands(call, generator)
    operands["ids"].random_(-1, 6, generator=generator)[:, 0] = (
        1  # a busy expert, and skipped picks
    )
    if has_wide_rows:
        operands["x"][::50, :32] *= 2.0**-30
        for _, scales, _ in WEIGHT_OPERANDS:
            operands[scales].view(-1)[::1001] -= 30
    result = runner(plan, call)(list(operands.values()))
    assert trials.difference(call, result.double(), trials.expected(call, operands)) is None


each_sorted_tiling = pytest.mark.parametrize(
    ("tiling", "width_step"),
    [(tiling, height.width_step) for height in expert_planner.HEIGHTS for tiling in height.tilings],
    ids=name_of,
)


@pytest.mark.parametrize(("dtype", "mode"), [(BF16, "fp8"), (BF16, "mxfp4"), (FP16, "fp8")])
@each_sorted_tiling
def test_each_narrow_tiling_of_experts_on_ragged_groups(tiling, width_step, dtype, mode):
    tiling = narrowed(tiling, call := experts(131, 3, dtype, mode))
    assert_experts_right(SortedPlan(tiling, tiling, width_step), call, has_wide_rows=True)


@pytest.mark.parametrize(("dtype", "mode"), [*INPUTS, (BF16, "fp8")])
@each_sorted_tiling
def test_each_tiling_of_sorted_experts_on_ragged_groups(tiling, width_step, dtype, mode):
    assert_experts_right(SortedPlan(tiling, tiling, width_step), experts(131, 3, dtype, mode))


@pytest.mark.parametrize(("dtype", "mode"), [*INPUTS, (FP16, "fp8")])
@pytest.mark.parametrize("top_k", [1, 3])
@pytest.mark.parametrize("tiling", expert_planner.UNSORTED_TILINGS, ids=name_of)
def test_each_tiling_of_unsorted_experts_on_ragged_shapes(tiling, top_k, dtype, mode):
    assert_experts_right(UnsortedPlan(tiling, tiling), experts(3, top_k, dtype, mode))


@pytest.mark.parametrize("team_warps", [2, 8])
def test_experts_make_their_output_a_column_at_a_time(monkeypatch, team_warps):
    """A column is wider than one of these tiles, and narrower than the other."""
    monkeypatch.setattr(sorted_experts, "COLUMNS_BYTES", 1)
    tiling = Tiling(64, 2, team_warps, 1, 2, 1)
    assert_experts_right(SortedPlan(tiling, tiling, 64), experts(131, 3, BF16, "unquantized"))
