"""The first-use check's trials of the backward pass."""

from collections.abc import Iterator
from functools import partial

import torch

from mxfp4._backends import trials
from mxfp4._backends.call import Call, Run
from mxfp4._core.accuracy import excess_error
from mxfp4._core.experts import Stack
from mxfp4._core.format import BLOCK, NAN_SCALE, encode
from mxfp4._core.layouts import PLAIN, Layout
from mxfp4._core.rotation import HADAMARD, Rotation

_CPU = torch.device("cpu")
# Exponents. Extreme scales send some kernels down a slow path, so mild ones are tried too.
_SCALE_SPREADS = (100, 1)
# Where a weight's rotation is undone before a product in bfloat16, the weight is rounded.
_ROUNDED_WEIGHT_TOLERANCE = 4e-3
_EXPERTS, _K = 3, 288


def backward_call(
    device: torch.device,
    rows: int,
    shape: tuple[int, int, int],
    layout: Layout,
    dtype: torch.dtype = torch.bfloat16,
    out_dtype: torch.dtype = torch.bfloat16,
    rotation: Rotation | None = None,
) -> Call:
    """`shape` is a stack's. With more than one weight, the call has picks."""
    absent = torch.empty(0, device="meta")
    stack = Stack(absent, absent, None, shape, layout.name, rotation)
    ids_dtype = torch.int64 if shape[0] > 1 else None
    return Call.backward(stack, device, rows, dtype, out_dtype, ids_dtype)


def small_calls(device: torch.device, layout: Layout, has_picks: bool) -> Iterator[Call]:
    """Few rows and many, in ragged shapes that go round a kernel's loop."""
    call, bf16, wide = partial(backward_call, device), torch.bfloat16, torch.float32
    if has_picks:
        shape = _EXPERTS, 352, _K
        yield call(4, shape, layout, wide, bf16)
        yield call(300, shape, layout, wide, bf16, HADAMARD)
        yield call(37, shape, layout, wide, wide)
    else:
        yield call(5, (1, 1100, _K), layout)
        yield call(300, (1, 328, _K), layout, bf16, bf16, HADAMARD)
        yield call(37, (1, 333, _K), PLAIN, wide, wide, HADAMARD)


def _hard_operands(call: Call, spread: int, generator: torch.Generator) -> trials.Operands:
    """Scales that cancel, a NaN on each side, and NaN as padding and in skipped picks' rows."""
    gemm, layout = call.first, call.first.weight.layout
    normal = partial(torch.randn, generator=generator, dtype=torch.float32, device=_CPU)
    draw = partial(torch.randint, generator=generator, device=_CPU)
    factors = 2.0 ** draw(-spread, spread + 1, (gemm.n,)).float()
    gradient = normal(gemm.m, gemm.n) * factors
    if call.out_dtype == torch.bfloat16:  # which lets a kernel round the gradient
        gradient = gradient.bfloat16()
    blocks = normal(gemm.groups, gemm.n, gemm.k // BLOCK, BLOCK) / factors[:, None, None]
    w = (blocks * 2.0 ** draw(-2, 3, (*blocks.shape[:-1], 1))).view(-1, gemm.k)
    gradient[1, 0] = w[1, BLOCK] = torch.nan
    gradient[0, 1] = 0
    operands = {"x": gradient.to(gemm.x.dtype)}
    if call.has_picks:
        ids = operands["ids"] = draw(-1, gemm.groups + 1, (gemm.m,), dtype=call.ids_dtype)
        ids[0], ids[1], ids[2::2] = 0, 0, 1
        operands["x"][(ids < 0) | (ids >= gemm.groups)] = torch.nan
    plain_codes, plain_scales = encode(w, "even")
    codes, scales = layout.pack(plain_codes, plain_scales)
    _, is_scale = layout.pack(plain_codes, torch.ones_like(plain_scales))
    return {**operands, "codes": codes, "scales": scales.where(is_scale.bool(), NAN_SCALE)}


def differences(run: Run, call: Call, generator: torch.Generator) -> Iterator[str]:
    """How the results of a backward call, with a bf16 or float32 gradient, break the contract."""
    may_round_weight = call.first.prologue.rotation and call.out_dtype == torch.bfloat16
    for spread in _SCALE_SPREADS:
        operands = _hard_operands(call, spread, generator)
        actual, expected = trials.result_of(run, call, operands), trials.expected(call, operands)
        if (ids := operands.get("ids")) is not None:
            actual[(ids < 0) | (ids >= call.first.groups)] = 0  # those rows need not be written
        if may_round_weight and torch.equal(actual.isnan(), expected.isnan()):
            error = excess_error(actual.nan_to_num(), expected.nan_to_num())
            if error <= _ROUNDED_WEIGHT_TOLERANCE:
                continue
        if difference := trials.difference(call, actual, expected):
            yield difference
