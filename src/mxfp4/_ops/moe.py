"""A mixture of experts. It gathers its operands, and then goes the way of every call."""

import math
from typing import Protocol

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from mxfp4._backends.call import Call
from mxfp4._core.experts import ExpertWeights, PackedExperts, Stack
from mxfp4._core.format import Activations, Rule
from mxfp4._core.gates import Glu, SwiGLU, is_described
from mxfp4._core.tensor import MXFP4Tensor
from mxfp4._ops import checks, direct, dispatched, prepared, recorded_experts, unfused
from mxfp4._ops.low_rank import LowRank

DEFAULT_GLU = SwiGLU()


def pack_experts(
    gate_up: MXFP4Tensor,
    down: MXFP4Tensor,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    interleaved: bool = False,
    glu: Glu = DEFAULT_GLU,
    *,
    ranks: int = 1,
) -> PackedExperts:
    """Copies a layer's experts into their device's fastest layout, for `moe`.

    Args:
        gate_up: [E, 2I, H], with H and I multiples of 32.
        down: [E, H, I].
        gate_up_bias: [E, 2I], in the order of gate_up's rows. Biases are shared, not copied.
        down_bias: [E, H], added before the routing weight is applied.
        interleaved: whether gate and up rows alternate. If not, the I gate rows come first.
        glu: a SwiGLU, a GeGLU, or more slowly any function of float32 (gate, up), both [rows, I].
        ranks: in expert parallelism, how many ranks share the layer. It only affects speed.
    """
    checks.check_expert_weights(gate_up, down)
    checks.check_bias("gate_up_bias", gate_up_bias, gate_up.shape, gate_up.device)
    checks.check_bias("down_bias", down_bias, down.shape, gate_up.device)
    checks.check_glu(glu)
    if not isinstance(interleaved, bool):
        raise TypeError(f"interleaved must be True or False, not {interleaved!r}")
    checks.check_ranks(ranks)
    experts = PackedExperts.__new__(PackedExperts)
    experts._pack(gate_up, down, gate_up_bias, down_bias, interleaved, glu, ranks)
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
    checks.check_experts(experts)
    return mix(x, experts, topk_ids, topk_weights, activations, rule, out, backend)


class Holder(Protocol):
    """Packed experts, or a layer of them."""

    @property
    def _held(self) -> ExpertWeights: ...

    @property
    def _operands(self) -> tuple[object, tuple[Tensor, ...]]:
        """All of `_held` that a guard on its tensors would miss, and those tensors in order."""


def mix(
    x: Tensor,
    holder: Holder,
    ids: Tensor,
    weights: Tensor,
    activations: Activations,
    rule: Rule,
    out: Tensor | None = None,
    backend: str | None = None,
    low_rank: tuple[LowRank, ...] = (),
) -> Tensor:
    """`moe`, for a layer too."""
    if not (is_dynamo_compiling() or low_rank):
        # Every eager call pays for each line of this.
        try:
            signature, tensors = holder._operands
            operands = (x, ids, weights) + tensors  # noqa: RUF005 (it is faster)
            key: tuple[object, ...]
            key = x.shape, ids.shape, weights.is_nested, signature, activations, rule, backend
            if out is not None:
                key += "out", out.is_nested
            variants = prepared.calls[key]
        except (KeyError, AttributeError, TypeError, RuntimeError):  # the checks find any fault
            variants = ()
        for repeat, _, _ in variants:
            if (result := repeat(operands, out)) is not None:
                return result

    gate_up, down, _, glu, _ = experts = holder._held
    can_fuse = is_described(glu) and len(low_rank) == 0  # dynamo cannot trace `not` here
    inputs: dict[str, object] = {"x": x, "topk_ids": ids, "topk_weights": weights}
    inputs |= _named_tensors("gate_up", gate_up) | _named_tensors("down", down)
    for index, term in enumerate(low_rank):
        inputs |= {f"A of adapter {index}": term.a, f"B of adapter {index}": term.b}
    is_dispatched = direct.needs_operator({**inputs, "out": out})
    checks.check_moe(x, experts, ids, weights, activations, rule)
    checks.check_out_and_backend(out, backend, x.device)
    tokens, top_k = math.prod(x.shape[:-1]), ids.shape[-1]
    if can_fuse and not is_dispatched:
        call = checked_call(x, experts, ids, weights, activations, rule)
        return prepared.run_first(key, call, operands, tuple(x.shape), out, backend)

    if out is not None:
        checks.check_out(out, x.shape, x.dtype, x.device, has_out_dtype=False)
    rows, picks = x.reshape(tokens, x.shape[-1]), [t.reshape(tokens, top_k) for t in (ids, weights)]
    arguments = rows, experts, picks[0], picks[1], activations, rule, backend
    if can_fuse and not any(map(checks.wants_gradient, inputs.values())):
        result = dispatched.moe(*arguments).view(x.shape)
    elif can_fuse and out is None and (recorded := recorded_experts.recorder(*arguments)):
        return prepared.record_first(key, operands, recorded)
    else:
        way = unfused.moe if is_dispatched else unfused.moe_in_pieces
        result = way(*arguments, low_rank=low_rank).view(x.shape)
    return result if out is None else out.copy_(result)


def checked_call(
    x: Tensor,
    experts: ExpertWeights,
    ids: Tensor,
    weights: Tensor,
    activations: Activations,
    rule: Rule,
) -> Call:
    """For real tensors that have passed `check_moe`."""
    checks.check_stacks(experts.gate_up, experts.down)
    options = math.prod(x.shape[:-1]), ids.shape[-1], x.dtype, activations, rule, ids.dtype
    return Call.experts(experts, x.device, *options, routing_dtype=weights.dtype)


def _named_tensors(name: str, stack: Stack) -> dict[str, object]:
    parts = ("codes", stack.codes), ("scales", stack.scales), ("bias", stack.bias)
    return {f"the {part} of {name}": tensor for part, tensor in parts}
