"""Made-up operands for a call, and the comparison of its result with the reference's.

The first-use check and `mxfp4 tune` both judge by these.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from mxfp4._backends import reference
from mxfp4._backends.call import WEIGHT_OPERANDS, Call, Run
from mxfp4._backends.gemm import Gemm, Norm
from mxfp4._core.accuracy import MOE_TOLERANCES, excess_error, tolerance
from mxfp4._core.experts import ExpertWeights, Stack
from mxfp4._core.format import BLOCK, FLOAT_DTYPES, NAN_SCALE, Activations, Rule, encode
from mxfp4._core.gates import Gate, GeGLU, SiTU, StepSwiGLU, SwiGLU
from mxfp4._core.integers import round_up
from mxfp4._core.layouts import Layout
from mxfp4._core.rotation import HADAMARD
from mxfp4._core.tensor import MXFP4Tensor

Operands = dict[str, Tensor]  # in the order of `Call.operands`

_CPU = torch.device("cpu")
# Exponents. Extreme scales send some kernels down a slow path, so mild ones are tried too.
_SCALE_SPREADS = (100, 1)
_TIES = (0.25, -0.75, 1.25, -1.75, 2.5, -3.5, 5.0, 6.5, -0.0, -0.01)
_CODES_DEVIATION = 2.9  # of uniformly random E2M1 values
_UNIT_SCALE = 127
_GATE_ERROR_GROWTH = 3  # it multiplies two sums, one of them by way of a sigmoid

_EXPERTS, _HIDDEN, _INTERMEDIATE, _TOP_K = 3, 288, 96, 2
_TOKENS = (2, 37)  # too few to sort, and enough for an expert to have two tiles
# Large enough that the second product takes staged tiles.
_CHAIN_TOKENS, _CHAIN_WIDTH, _CHAIN_OUTPUTS = 150, 2080, 1056
# One of each kind, with bounds that the trials' sums reach.
_GATES: dict[str, Gate] = {
    glu._kind: glu
    for glu in (
        SwiGLU(alpha=1.702, limit=1.5, up_offset=1.0),
        GeGLU(),
        GeGLU("tanh"),
        SiTU(gate_cap=1.5, up_cap=2.5),
        StepSwiGLU(limit=1.5),
    )
}


def small_experts(
    device: torch.device, layout: Layout, mode: Activations, gate: str = "swiglu"
) -> Iterator[Call]:
    """Rotated, with biases."""
    bf16 = torch.empty(0, dtype=torch.bfloat16, device="meta")
    gate_up, down = (
        Stack(bf16, bf16, bf16, (_EXPERTS, *sizes), layout.name, HADAMARD)
        for sizes in ((2 * _INTERMEDIATE, _HIDDEN), (_HIDDEN, _INTERMEDIATE))
    )
    experts = ExpertWeights(gate_up, down, False, _GATES[gate])
    for tokens in _TOKENS:
        yield Call.experts(experts, device, tokens, _TOP_K, torch.bfloat16, mode)


def with_every_step(gemm: Gemm, gate: str = "swiglu") -> Gemm:
    """With a norm, a gate and a residual."""
    options = gemm.device, gemm.weight.layout, gemm.x.dtype, gemm.x.format
    return Gemm.dense(
        *(gemm.m, round_up(gemm.n, 2 * BLOCK), gemm.k, *options),
        out_dtype=gemm.epilogue.out_dtype,
        norm=Norm(gemm.x.dtype, 0.0),
        glu=_GATES[gate],
        residual_dtype=gemm.x.dtype,
    )


def small_chain(
    device: torch.device, layout: Layout, mode: Activations, gate: str = "swiglu"
) -> Call:
    options = device, layout, torch.bfloat16, mode
    gate_up = Gemm.dense(_CHAIN_TOKENS, 2 * _CHAIN_WIDTH, _HIDDEN, *options, glu=_GATES[gate])
    return Call(gate_up, Gemm.dense(_CHAIN_TOKENS, _CHAIN_OUTPUTS, _CHAIN_WIDTH, *options))


def exactly_normalized(m: int, k: int, generator: torch.Generator | None = None) -> Tensor:
    """Tokens whose mean squares are powers of four, so that no rounding of a norm is in doubt."""
    draw = partial(torch.randint, generator=generator, device=_CPU)
    sizes = torch.tensor([0.5, 0.5, 0.5, 0.5, 1, 1, 1, 2], device=_CPU).repeat(k // 8)
    signs = 2 * draw(2, (m, k)) - 1
    return sizes[draw(1 << 30, (m, k)).argsort()] * signs * 2.0 ** draw(-2, 3, (m, 1))


def random_weight(
    rows: int, k: int, layout: Layout, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Random bytes, which are far quicker to make than to quantise. A product keeps x's size."""
    draw = partial(torch.randint, generator=generator, device=generator.device, dtype=torch.uint8)
    scale = _UNIT_SCALE - round(math.log2(_CODES_DEVIATION * k**0.5))
    codes_shape, scales_shape = layout.shapes(rows, k)
    scales = draw(scale - 1, scale + 2, scales_shape)
    return draw(0, 256, codes_shape), scales


def random_operands(call: Call, generator: torch.Generator) -> Operands:
    """For a call with float activations, on the generator's device. The routing is even."""
    normal = partial(torch.randn, generator=generator, device=generator.device, dtype=torch.float32)
    first, tokens = call.first, call.tokens
    operands = {"x": normal(tokens, first.k).to(first.x.dtype)}
    if call.has_picks:
        scores, ids = normal(tokens, first.groups).topk(call.top_k)
        operands["ids"] = ids.to(call.ids_dtype)
        if call.routing_dtype:
            operands["routing_weights"] = scores.softmax(-1).to(call.routing_dtype)
    if dtype := call.products[-1].epilogue.residual_dtype:
        operands["residual"] = normal(call.out_shape).to(dtype)
    if norm := first.prologue.norm:
        operands["gain"] = normal(first.k).to(norm.gain_dtype)
    for (codes, scales, bias), gemm in zip(WEIGHT_OPERANDS, call.products, strict=False):
        weight = random_weight(gemm.groups * gemm.n, gemm.k, gemm.weight.layout, generator)
        operands[codes], operands[scales] = weight
        if gemm.epilogue.bias_dtype:
            operands[bias] = normal(gemm.groups, gemm.n).to(gemm.epilogue.bias_dtype)
    return operands


def _normal(rows: int, columns: int, generator: torch.Generator) -> Tensor:
    return torch.randn(rows, columns, generator=generator, dtype=torch.float64, device=_CPU)


def _powers_of_two(first: int, last: int, count: int) -> Tensor:
    return 2.0 ** torch.linspace(first, last, count, dtype=torch.float64, device=_CPU).round()


def _hard_product(gemm: Gemm, spread: int, generator: torch.Generator) -> Operands:
    """Scales that cancel, a NaN on each side that meets only zeros, and NaN as padding."""
    m, n, k, layout = gemm.m, gemm.n, gemm.k, gemm.weight.layout
    factors = _powers_of_two(-spread, spread, k // BLOCK).repeat_interleave(BLOCK)
    x, w = _normal(m, k, generator), _normal(n, k, generator) / factors
    if gemm.x.format != "fp8":  # which lets a kernel keep or flush a token's tiniest values
        x *= factors
    x[1, 0] = w[1, BLOCK] = torch.nan
    x[0, BLOCK : 2 * BLOCK] = w[0, :BLOCK] = 0
    plain_codes, plain_scales = encode(w.float(), "even")
    codes, scales = layout.pack(plain_codes, plain_scales)
    _, is_scale = layout.pack(plain_codes, torch.ones_like(plain_scales))
    return {
        "x": x.to(gemm.x.dtype),
        "codes": codes,
        "scales": scales.where(is_scale.bool(), NAN_SCALE),
    }


def hard_operands(call: Call, generator: torch.Generator) -> Iterator[Operands]:
    """For the first-use check's calls, on the CPU."""
    gemm = call.first
    if not (call.has_picks or gemm.is_fused):
        yield from (_hard_product(call.first, spread, generator) for spread in _SCALE_SPREADS)
        return
    operands = random_operands(call, generator)
    if call.has_picks:
        # One expert gets every token, and some of the other picks are skipped.
        operands["ids"].random_(-1, gemm.groups + 1, generator=generator)[:, 0] = 1
    else:
        operands["x"] = exactly_normalized(gemm.m, gemm.k, generator).to(gemm.x.dtype)
    yield operands


def result_of(run: Run, call: Call, operands: Operands) -> Tensor:
    """On the operands' own device."""
    out = torch.full(call.out_shape, torch.nan, dtype=call.out_dtype, device=call.device)
    run([tensor.to(call.device) for tensor in operands.values()], out)
    return out.to(operands["x"].device)


def expected(call: Call, operands: Operands) -> Tensor:
    dtype = call.out_dtype if call.second else torch.float64
    out = operands["x"].new_empty(call.out_shape, dtype=dtype)
    reference.run(call, list(operands.values()), out)
    return out.double()


def difference(call: Call, actual: Tensor, expected: Tensor) -> str | None:
    """How a result breaks the accuracy contract, if it does."""
    if misplaced := int((actual.isnan() != expected.isnan()).sum()):
        return f"disagreed with the reference on whether {misplaced} outputs are NaN"
    actual, expected, mode = actual.nan_to_num(), expected.nan_to_num(), call.first.x.format
    if call.second:
        errors = (actual - expected).norm(dim=1) / expected.norm(dim=1)
        error, most = float(errors.max()), MOE_TOLERANCES[mode]
    else:
        error, most = excess_error(actual, expected), tolerance(mode, call.out_dtype)
        most *= _GATE_ERROR_GROWTH if call.first.epilogue.glu else 1
    return None if error <= most else f"had a relative error of {error:.1e}"


def quantizer_faults(
    quantize: Callable[[Tensor, Rule], MXFP4Tensor | None],
    device: torch.device,
    generator: torch.Generator,
) -> Iterator[str]:
    """Tries blocks of ties and signed zeros, from the subnormals up, and NaN and infinity."""
    for dtype in FLOAT_DTYPES:
        x = _normal(256, BLOCK, generator)
        x[:, : len(_TIES)] = x.new_tensor(_TIES)
        smallest, largest = (-26, 12) if dtype == torch.float16 else (-131, 124)
        x *= _powers_of_two(smallest, largest, len(x))[:, None]
        x[100, 7], x[101, 30], x[102] = torch.nan, -torch.inf, 0
        actual, (codes, scales) = (
            quantize(x.to(dtype).to(device), "even"),
            encode(x.to(dtype), "even"),
        )
        assert actual
        wrong = (actual.codes.to(_CPU) != codes).any(-1, True) | (actual.scales.to(_CPU) != scales)
        if wrong.any():
            yield f"its quantiser got {int(wrong.sum())} of {len(x)} {dtype} blocks wrong"
