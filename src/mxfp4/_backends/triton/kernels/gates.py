"""The gates, as _core/gates.py defines them: each is a factor of g times a factor of u.

Each factor comes with its derivative, which the compiler drops where nothing uses it. As in
torch, a clamp passes the gradient at its very edge, and none for NaN. A bound of 0 is none.
"""

import triton
import triton.language as tl


@triton.jit
def _at_most(x: tl.tensor, LIMIT: tl.constexpr) -> tl.tensor:
    return tl.where(x > LIMIT, LIMIT, x)  # tl.minimum would turn NaN into the limit


@triton.jit
def _clamp(x: tl.tensor, LIMIT: tl.constexpr) -> tl.tensor:
    return tl.where(x > LIMIT, LIMIT, tl.where(x < -LIMIT, -LIMIT, x))


@triton.jit
def _sigmoid_slope(z: tl.tensor) -> tl.tensor:
    power = tl.exp(-tl.abs(z))
    return power / ((1 + power) * (1 + power))


@triton.jit
def _swish(g: tl.tensor, ALPHA: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    divisor = 1 + tl.exp(-ALPHA * g)
    return g / divisor, 1 / divisor + g * (ALPHA * _sigmoid_slope(ALPHA * g))


@triton.jit
def _soft_cap(x: tl.tensor, CAP: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """cap * tanh(x / cap), by the fit in NVIDIA's epilogue/gate_functions.cuh."""
    y = _clamp(x * (1 / CAP), 9.0)
    s = y * y
    above = (((1.34198253e-8 * s + 2.06612640e-5) * s + 3.49899614e-3) * s + 1.33839801e-1) * s + 1
    below = (((7.80473044e-7 * s + 3.29103845e-4) * s + 2.58902069e-2) * s + 4.67173010e-1) * s + 1
    return y * above / below * CAP, 4 * _sigmoid_slope(x * (2 / CAP))


@triton.jit
def _gelu(g: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """By the fit of the normal distribution's tail in the CPU's fusion/gate.h."""
    t = 3.25 / (3.25 + tl.abs(g))
    fit = ((3.62740420e-2 * t - 1.46931887e-1) * t + 1.69069484e-1) * t - 2.52170973e-2
    fit = (((fit * t + 1.14919655e-1) * t + 1.05848707e-1) * t + 1.23310238e-1) * t + 1.22726910e-1
    bell = tl.exp(-0.5 * g * g)
    tail = fit * t * bell
    chance = tl.where(g < 0, tail, 1 - tail)
    PEAK_DENSITY: tl.constexpr = 0.3989422804014327
    return g * chance, chance + g * bell * PEAK_DENSITY


@triton.jit
def _gelu_tanh(g: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """(1 + tanh(z)) / 2 is sigmoid(2z), and z is sqrt(2 / pi) * (g + 0.044715 g^3)."""
    LINEAR: tl.constexpr = 2 * 0.7978845608028654
    CUBIC: tl.constexpr = 0.044715 * LINEAR
    twice_z = g * (g * g * CUBIC + LINEAR)
    divisor = 1 + tl.exp(-twice_z)
    return g / divisor, 1 / divisor + g * _sigmoid_slope(twice_z) * (g * g * (3 * CUBIC) + LINEAR)


@triton.jit
def _gate_factor(
    g: tl.tensor,
    GATE: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    GATE_CAP: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    if GATE == "swiglu":
        if LIMIT > 0:
            factor, slope = _swish(_at_most(g, LIMIT), ALPHA)
            slope = tl.where(g <= LIMIT, slope, 0.0)
        else:
            factor, slope = _swish(g, ALPHA)
    elif GATE == "swiglu_step":
        factor, slope = _swish(g, ALPHA)
        slope *= (factor <= LIMIT).to(tl.float32)
        factor = _at_most(factor, LIMIT)
    elif GATE == "situ":
        capped, capped_slope = _soft_cap(g, GATE_CAP)
        divisor = 1 + tl.exp(-g)
        factor, slope = capped / divisor, capped_slope / divisor + capped * _sigmoid_slope(g)
    elif GATE == "geglu":
        factor, slope = _gelu(g)
    else:
        tl.static_assert(GATE == "geglu_tanh")
        factor, slope = _gelu_tanh(g)
    return factor, slope


@triton.jit
def _up_factor(
    u: tl.tensor, LIMIT: tl.constexpr, UP_OFFSET: tl.constexpr, UP_CAP: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    if UP_CAP > 0:
        factor, slope = _soft_cap(u, UP_CAP)
    elif LIMIT > 0:
        factor, slope = _clamp(u, LIMIT), (tl.abs(u) <= LIMIT).to(tl.float32)
    else:
        factor, slope = u, tl.full(u.shape, 1, tl.float32)
    return factor + UP_OFFSET, slope


@triton.jit
def apply_gate(
    sums: tl.tensor,
    GATE: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    UP_OFFSET: tl.constexpr,
    GATE_CAP: tl.constexpr,
    UP_CAP: tl.constexpr,
) -> tl.tensor:
    """Along each row of sums, gates and ups alternate."""
    g, u = tl.split(sums.reshape(sums.shape[0], sums.shape[1] // 2, 2))
    of_gate, _ = _gate_factor(g, GATE, ALPHA, LIMIT, GATE_CAP)
    of_up, _ = _up_factor(u, LIMIT, UP_OFFSET, UP_CAP)
    return of_gate * of_up


@triton.jit
def gate_gradient(
    sums: tl.tensor,
    gradient: tl.tensor,
    GATE: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    UP_OFFSET: tl.constexpr,
    GATE_CAP: tl.constexpr,
    UP_CAP: tl.constexpr,
) -> tl.tensor:
    """That of one row of sums, given that of its outputs."""
    g, u = tl.split(sums.reshape(gradient.shape[0], 2))
    of_gate, gate_slope = _gate_factor(g, GATE, ALPHA, LIMIT, GATE_CAP)
    of_up, up_slope = _up_factor(u, LIMIT, UP_OFFSET, UP_CAP)
    pairs = tl.join(gradient * (of_up * gate_slope), gradient * (of_gate * up_slope))
    return pairs.reshape(sums.shape[0])
