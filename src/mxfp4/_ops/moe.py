"""A mixture of experts.

With a `SwiGLU`, the back end runs the whole layer. With any other gate, or where a gradient is
wanted, it runs only the two products, and torch does the rest.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from mxfp4._backends import moe_candidates
from mxfp4._backends.moe import Layer as Layer
from mxfp4._backends.moe import Mix, describe_layer
from mxfp4._core.experts import Glu, PackedExperts, Stack, SwiGLU, alternate
from mxfp4._core.format import Activations, Rule
from mxfp4._core.memory import ALIGNMENT, can_write_directly
from mxfp4._core.tensor import MXFP4Tensor
from mxfp4._ops import checks, grouped, moe_checks, routing
from mxfp4._runtime.torch_internals import allocator

DEFAULT_GLU = SwiGLU()
_MOST_PREPARED_CALLS = 4096


class _PreparedCall(NamedTuple):
    recognizes: routing.Recognizer
    new_out: Callable[[], Tensor]
    mix: Mix


# As in `linear`, each kind of call pays for its checks once. No tensor is kept here.
_prepared: dict[object, _PreparedCall] = {}


def pack_experts(
    gate_up: MXFP4Tensor,
    down: MXFP4Tensor,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    interleaved: bool = False,
    glu: Glu = DEFAULT_GLU,
) -> PackedExperts:
    """Copies a layer's experts into their device's fastest layout, for `moe`.

    Args:
        gate_up: [E, 2I, H], with H and I multiples of 32.
        down: [E, H, I].
        gate_up_bias: [E, 2I], in the order of gate_up's rows. Biases are shared, not copied.
        down_bias: [E, H], added before the routing weight is applied.
        interleaved: whether gate and up rows alternate. If not, the I gate rows come first.
        glu: a SwiGLU, or more slowly any function of float32 (gate, up), both [rows, I].
    """
    moe_checks.check_weights(gate_up, down)
    moe_checks.check_bias("gate_up_bias", gate_up_bias, gate_up.shape, gate_up.device)
    moe_checks.check_bias("down_bias", down_bias, down.shape, gate_up.device)
    moe_checks.check_glu(glu)
    if not isinstance(interleaved, bool):
        raise TypeError(f"interleaved must be True or False, not {interleaved!r}")
    experts = PackedExperts.__new__(PackedExperts)
    experts._pack(gate_up, down, gate_up_bias, down_bias, interleaved, glu)
    return experts


def moe(
    x: Tensor,
    experts: PackedExperts,
    topk_ids: Tensor,
    topk_weights: Tensor,
    *,
    activations: Activations = "unquantized",
    rule: Rule = "even",
    out: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """Returns each token's weighted sum of `down(glu(gate_up(x)))` over the experts that it picks.

    Args:
        x: bfloat16, float16 or float32 [..., H]. The result has its shape and type.
        experts: from `pack_experts`.
        topk_ids: int32 or int64 [..., top_k]. An id outside [0, E) adds nothing.
        topk_weights: floats [..., top_k].
        activations: what both products' inputs become, as in `linear`.
        rule: the scale rule for quantising them.
        out: where to write the result.
        backend: a back end's name, or None for the fastest.
    """
    moe_checks.check_experts(experts)
    return mix(Layer.of(experts, activations, rule), x, topk_ids, topk_weights, out, backend)


def mix(
    layer: Layer,
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    out: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """`moe`, for a layer or an operator that holds the experts' tensors itself."""
    if is_dynamo_compiling() or out is not None or type(layer.glu) is not SwiGLU:
        return _check_and_mix(layer, x, ids, weights, out, backend)
    stacks = gate_up, down = layer.gate_up, layer.down
    biases = (stack.bias for stack in stacks if stack.bias is not None)
    tensors = x, ids, weights, gate_up.codes, gate_up.scales, down.codes, down.scales, *biases
    try:
        # As in `linear`, asking for shapes keeps nested tensors from the recogniser.
        forms = *(tensor.shape for tensor in tensors), x.dtype, ids.dtype, weights.dtype
        key = forms, down.bias is None, gate_up[3:], down[3:], layer[2:], backend
        call = _prepared.get(key)
    except (AttributeError, TypeError, RuntimeError):  # the checks find any fault
        return _check_and_mix(layer, x, ids, weights, out, backend)

    if call and call.recognizes(tensors) and not any(t.data_ptr() % ALIGNMENT for t in tensors):
        result = call.new_out()
        call.mix(x, stacks, ids, weights, result)
        return result
    remember = partial(_remember, key, layer, tensors, backend)
    return _check_and_mix(layer, x, ids, weights, out, backend, remember)


def _remember(key: object, layer: Layer, tensors: tuple[Tensor, ...], backend: str | None) -> None:
    """Prepares for later calls like this one, if its tensors can go to the back end as they are."""
    x, ids, weights, *_ = tensors
    if x.ndim != 2 or not ids.numel() or len(x) > grouped.piece_tokens(layer, x, ids, backend):
        return
    if not all(tensor.is_contiguous() for tensor in tensors):
        return
    if chosen := grouped.first_choice(describe_layer(layer, x, ids, weights), backend):
        if len(_prepared) >= _MOST_PREPARED_CALLS:
            _prepared.clear()
        new_out = allocator(tuple(x.shape), x.dtype, x.device)
        _prepared[key] = _PreparedCall(routing.recognizer(tensors), new_out, chosen)


def _check_and_mix(
    layer: Layer,
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    out: Tensor | None,
    backend: str | None,
    remember: Callable[[], None] | None = None,
) -> Tensor:
    gate_up, down, _, glu, activations, rule = layer
    inputs = {"x": x, "topk_ids": ids, "topk_weights": weights}
    for name, stack in ("gate_up", gate_up), ("down", down):
        for part in "codes", "scales", "bias":
            if (tensor := getattr(stack, part)) is not None:
                inputs[f"the {part} of {name}"] = tensor
    is_dispatched = routing.needs_operator({**inputs, "out": out})
    moe_checks.check_moe(x, gate_up, down, ids, weights)
    checks.check_activations(activations)
    checks.check_rule(rule)
    if out is not None:
        checks.check_floats("out", out)
        checks.check_out_matches(out, x.shape, x.dtype, x.device, has_out_dtype=False)
    if not is_dynamo_compiling():
        moe_candidates(backend, x.device)  # which checks the name

    shape, tokens, top_k = x.shape, math.prod(x.shape[:-1]), ids.shape[-1]
    rows = x.reshape(tokens, shape[-1]), ids.reshape(tokens, top_k), weights.reshape(tokens, top_k)
    is_fused = type(glu) is SwiGLU and not any(map(checks.wants_gradient, inputs.values()))
    if is_dispatched:
        whole = _fused_operator if is_fused else _unfused
        result = whole(layer, *rows, backend).view(shape)
    elif out is not None and can_write_directly(out, tuple(inputs.values())):
        _in_pieces(layer, *rows, out.view(rows[0].shape), backend)
        torch.autograd.graph.increment_version(out)
        return out
    else:
        result = x.new_empty(shape)
        _in_pieces(layer, *rows, result.view(rows[0].shape), backend)
        if remember:
            remember()
    return result if out is None else out.copy_(result)


def _in_pieces(
    layer: Layer, x: Tensor, ids: Tensor, weights: Tensor, out: Tensor, backend: str | None
) -> None:
    if not ids.numel():
        out.zero_()
        return
    step = grouped.piece_tokens(layer, x, ids, backend)
    whole = x, ids, weights, out
    pieces = [whole] if len(x) <= step else zip(*(torch.split(t, step) for t in whole), strict=True)
    for x, ids, weights, out in pieces:
        if type(layer.glu) is SwiGLU:
            call = describe_layer(layer, x, ids, weights)
            grouped.run(call, x, (layer.gate_up, layer.down), ids, weights, out, backend)
        else:
            out.copy_(_unfused(layer, x, ids, weights, backend))


def _fused_operator(
    layer: Layer, x: Tensor, ids: Tensor, weights: Tensor, backend: str | None
) -> Tensor:
    gate_up, down, interleaved, glu, activations, rule = layer
    assert isinstance(glu, SwiGLU)
    gate = glu.alpha, glu.limit, glu.up_offset
    result: Tensor = torch.ops.mxfp4.moe(
        x, ids, weights, *gate_up, *down, interleaved, *gate, activations, rule, backend
    )
    return result


def _unfused(layer: Layer, x: Tensor, ids: Tensor, weights: Tensor, backend: str | None) -> Tensor:
    gate_up, down, interleaved, glu, activations, rule = layer
    (tokens, top_k), (count, hidden, intermediate) = ids.shape, down.shape
    picks = ids.reshape(tokens * top_k, 1)
    is_kept = (picks >= 0) & (picks < count)

    def product(x: Tensor, ids: Tensor, stack: Stack, bias: Tensor | None) -> Tensor:
        codes, scales, _, shape, layout, rotation = stack
        sums: Tensor = torch.ops.mxfp4.grouped_linear(
            x, ids, codes, scales, shape, layout, rotation, activations, rule, backend
        )
        if bias is None:
            return sums
        return sums + bias[picks.clamp(0, count - 1).squeeze(1)].where(is_kept, 0)

    bias = gate_up.bias if interleaved or gate_up.bias is None else alternate(gate_up.bias)
    pairs = product(x, ids, gate_up, bias)
    gated = glu(pairs[:, 0::2], pairs[:, 1::2])
    checks.check_floats("the result of glu", gated)
    if gated.shape != (len(picks), intermediate):
        raise ValueError(
            f"glu returned shape {tuple(gated.shape)}, but must keep that of its arguments, "
            f"{(len(picks), intermediate)}"
        )
    outputs = product(gated.to(x.dtype), picks, down, down.bias)
    weighted = outputs * weights.reshape(picks.shape).where(is_kept, 0)
    return weighted.view(tokens, top_k, hidden).sum(1).to(x.dtype)
