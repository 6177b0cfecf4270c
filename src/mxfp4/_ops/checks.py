"""Argument checks. Each error names the values at fault and the fix."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from mxfp4._backends import candidates
from mxfp4._backends.call import Call
from mxfp4._backends.gemm import FP4, PARTIAL_SUM, Gemm, Norm
from mxfp4._core.experts import ExpertWeights, PackedExperts, Stack
from mxfp4._core.format import ACTIVATIONS, BLOCK, FLOAT_DTYPES, RULE_CARRIES, Activations, Rule
from mxfp4._core.gates import Gate, Glu
from mxfp4._core.norm import RMSNorm
from mxfp4._core.tensor import MXFP4Tensor, PackedWeight

# Kernels count rows, and the bytes of one row, in 32 bits. Offsets into a tensor have 64.
LARGEST_DIMENSION = 1 << 29


def wants_gradient(operand: object) -> bool:
    return isinstance(operand, Tensor) and operand.requires_grad and torch.is_grad_enabled()


def check_no_gradient(name: str, operand: object, refuser: str) -> None:
    if wants_gradient(operand):
        raise ValueError(
            f"{name} requires a gradient, but {refuser} has no backward pass; "
            f"call it under torch.no_grad() or torch.inference_mode(), or pass {name}.detach()"
        )


def check_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"unknown {name} {value!r}; choose from {', '.join(map(repr, choices))}")


def check_rule(rule: object) -> None:
    check_choice("rule", rule, tuple(RULE_CARRIES))


def check_activations(activations: object) -> None:
    check_choice("activations", activations, ACTIVATIONS)


def check_floats(name: str, tensor: object) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, not {type(tensor).__name__}")
    if tensor.dtype not in FLOAT_DTYPES:
        raise TypeError(
            f"{name} must be bfloat16, float16 or float32, not {tensor.dtype}; "
            "convert it with .to(torch.bfloat16)"
        )


def check_blocks(name: str, shape: torch.Size) -> None:
    if not shape or shape[-1] % BLOCK:
        raise ValueError(
            f"{name} has shape {tuple(shape)}, but MXFP4 needs a last dimension that is a multiple "
            f"of {BLOCK}; pad it with zeros"
        )
    if max(math.prod(shape[:-1]), shape[-1]) > LARGEST_DIMENSION:
        raise ValueError(
            f"{name} has shape {tuple(shape)}, with more than 2^29 rows or columns; split it"
        )


def check_weight(weight: object) -> None:
    if not isinstance(weight, MXFP4Tensor | PackedWeight):
        raise TypeError(
            f"weight must be an MXFP4Tensor or a PackedWeight, not {type(weight).__name__}; "
            "make one with mxfp4.pack(mxfp4.quantize(weight))"
        )
    if len(weight.shape) != 2:
        raise ValueError(f"weight must be [N, K], not {tuple(weight.shape)}; reshape it first")
    check_blocks("weight", weight.shape)


def check_device(name: str, device: torch.device, weight_device: torch.device) -> None:
    if device != weight_device:
        raise ValueError(
            f"{name} is on {device} but the weight is on {weight_device}; move one with .to()"
        )


def check_same_rotation(x: MXFP4Tensor, weight: MXFP4Tensor | PackedWeight) -> None:
    if x.rotation != weight.rotation:
        raise ValueError(
            f"x has rotation {x.rotation!r} but the weight has {weight.rotation!r}; "
            f"quantise x with rotation={weight.rotation!r}"
        )


def check_input(x: Tensor | MXFP4Tensor, weight: MXFP4Tensor | PackedWeight) -> None:
    n, k = weight.shape
    if isinstance(x, MXFP4Tensor):
        check_same_rotation(x, weight)
    else:
        check_floats("x", x)
    if x.shape[-1:] != (k,):
        raise ValueError(
            f"x has shape {tuple(x.shape)}, but a weight of shape {(n, k)} needs [..., {k}]; "
            "the weight is [N, K], as in torch.nn.Linear"
        )
    check_device("x", x.device, weight.device)


def _check_vector(name: str, vector: Tensor, size: int, weight: MXFP4Tensor | PackedWeight) -> None:
    check_floats(name, vector)
    if vector.shape != (size,):
        raise ValueError(
            f"{name} has shape {tuple(vector.shape)}, but a weight of shape "
            f"{tuple(weight.shape)} needs ({size},)"
        )
    check_device(name, vector.device, weight.device)


def check_linear(
    x: Tensor | MXFP4Tensor,
    weight: MXFP4Tensor | PackedWeight,
    bias: Tensor | None,
    activations: Activations,
    rule: Rule,
    out_dtype: torch.dtype | None,
    **fusion: Any,
) -> Call:
    """`fusion` goes to `Gemm.dense`, and is checked already."""
    check_weight(weight)
    check_held_tensors("the weight", weight)
    check_activations(activations)
    check_rule(rule)
    n, k = weight.shape
    if isinstance(x, MXFP4Tensor):
        check_held_tensors("x", x)
    check_input(x, weight)
    check_blocks("x", x.shape)
    if bias is not None:
        _check_vector("bias", bias, n, weight)
    if out_dtype is not None and out_dtype is not PARTIAL_SUM:
        check_float_dtype("out_dtype", out_dtype)

    gemm = Gemm.dense(
        math.prod(x.shape[:-1]),
        n,
        k,
        weight.device,
        weight._layout,
        FP4 if isinstance(x, MXFP4Tensor) else x.dtype,
        activations,
        rule=rule,
        rotation=weight.rotation,
        bias_dtype=None if bias is None else bias.dtype,
        out_dtype=out_dtype,
        is_strided=not (x._codes if isinstance(x, MXFP4Tensor) else x).is_contiguous(),
        **fusion,
    )
    return Call(gemm)


def check_fusion(
    x: Tensor | MXFP4Tensor,
    weight: MXFP4Tensor | PackedWeight,
    norm: RMSNorm | None,
    glu: Glu | None,
    residual: Tensor | None,
) -> None:
    """What surrounds a product. torch.compile can trace these checks."""
    check_weight(weight)
    check_input(x, weight)
    n, k = weight.shape
    if norm is not None:
        if type(norm) is not RMSNorm:
            raise TypeError(
                f"norm must be an mxfp4.RMSNorm, not {type(norm).__module__}."
                f"{type(norm).__name__}; make one with mxfp4.RMSNorm(gain, eps)"
            )
        if isinstance(x, MXFP4Tensor):
            raise TypeError("x is quantised already, so it cannot take a norm; pass it as floats")
        _check_vector("gain", norm.gain, k, weight)
    if glu is not None:
        check_glu(glu)
        if n % 2:
            raise ValueError(f"glu needs as many gate rows as up rows, but the weight has {n} rows")
    if residual is not None:
        check_floats("residual", residual)
        if residual.shape != (shape := (*x.shape[:-1], n if glu is None else n // 2)):
            raise ValueError(
                f"residual has shape {tuple(residual.shape)}, but the result has {shape}; "
                "to broadcast it, expand it first"
            )
        check_device("residual", residual.device, weight.device)


def check_fused(
    x: Tensor | MXFP4Tensor,
    weight: MXFP4Tensor | PackedWeight,
    bias: Tensor | None,
    activations: Activations,
    rule: Rule,
    out_dtype: torch.dtype | None,
    norm: RMSNorm | None,
    glu: Gate | None,
    residual: Tensor | None,
    down: tuple[PackedWeight, Tensor | None] | None = None,
) -> Call:
    """Any `glu` is a Gate. `down` is the weight and the bias of a chain's second product."""
    if down:
        first = check_fused(x, weight, bias, activations, rule, None, norm, glu, None)
        like = torch.empty((), dtype=first.out_dtype, device=first.device)
        gated = like.expand(*x.shape[:-1], first.first.outputs)
        second = check_fused(gated, *down, activations, rule, out_dtype, None, None, residual).first
        return Call(first.first, replace(second, x=replace(second.x, is_strided=False)))
    check_fusion(x, weight, norm, glu, residual)
    return check_linear(
        *(x, weight, bias, activations, rule, out_dtype),
        norm=norm and Norm(norm.gain.dtype, norm.eps),
        glu=glu,
        residual_dtype=None if residual is None else residual.dtype,
    )


def check_held_tensors(name: str, operand: MXFP4Tensor | PackedWeight) -> None:
    """Offloaders assign to a tensor's `.data`, which its holder never hears of."""
    *leading, k = operand.shape
    codes, scales = operand._codes, operand._scales
    if isinstance(operand, MXFP4Tensor):
        fits = (codes.shape, scales.shape) == ((*leading, k // 2), (*leading, k // BLOCK))
    else:
        fits = (codes.shape, scales.shape) == operand._layout.shapes(*operand.shape)
        fits &= codes.is_contiguous() and scales.is_contiguous()
    if not (fits and codes.dtype == scales.dtype == torch.uint8 and codes.device == scales.device):
        found = (f"{t.dtype} {tuple(t.shape)} on {t.device}" for t in (codes, scales))
        raise ValueError(
            f"the codes and scales of {name} were changed in place, to {' and '.join(found)}; "
            "if they were offloaded, bring them back first"
        )


def check_float_dtype(name: str, dtype: object) -> None:
    if dtype not in FLOAT_DTYPES:
        raise TypeError(
            f"{name} must be torch.bfloat16, torch.float16 or torch.float32, not {dtype!r}"
        )


def check_out_and_backend(out: Tensor | None, backend: str | None, device: torch.device) -> None:
    """What can be checked before the result is known."""
    if out is not None:
        check_floats("out", out)
    if not torch.compiler.is_dynamo_compiling():
        candidates(backend, device)


def check_out(
    out: Tensor,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device,
    has_out_dtype: bool = True,
) -> None:
    if out.shape != shape:
        raise ValueError(f"out has shape {tuple(out.shape)}, but the result has {shape}")
    if out.dtype != dtype:
        remedy = f"out_dtype={out.dtype}, or " if has_out_dtype else ""
        raise TypeError(f"out is {out.dtype}, but the result is {dtype}; pass {remedy}another out")
    check_device("out", out.device, device)
    check_no_gradient("out", out, "a call that overwrites it")
    if not out.is_contiguous() and any(
        stride == 0 and size > 1 for size, stride in zip(shape, out.stride(), strict=True)
    ):
        raise ValueError(f"out has strides {out.stride()}, so its elements overlap; clone it")


def check_glu(glu: object) -> None:
    if glu is None:
        raise ValueError("experts with no gate are not supported, so glu cannot be None")
    if isinstance(glu, type) or not callable(glu):
        raise TypeError(
            f"glu must be an mxfp4.SwiGLU(...), GeGLU(...) or function of (gate, up), not {glu!r}"
        )


def check_gated(gated: Tensor, shape: tuple[int, ...]) -> None:
    check_floats("the result of glu", gated)
    if gated.shape != shape:
        raise ValueError(
            f"glu returned shape {tuple(gated.shape)}, but must keep that of its arguments, {shape}"
        )


def check_expert_sizes(count: int, hidden: int, intermediate: int) -> None:
    if min(count, hidden, intermediate) < 1 or hidden % BLOCK or intermediate % BLOCK:
        raise ValueError(
            f"cannot make {count} experts with H = {hidden} and I = {intermediate}: all three "
            f"must be positive, and H and I multiples of {BLOCK}"
        )
    if count * max(hidden, 2 * intermediate) > LARGEST_DIMENSION:
        raise ValueError(f"{count} such experts have more than 2^29 rows in all; split them")


def check_expert_shapes(gate_up: tuple[int, ...], down: tuple[int, ...]) -> None:
    if len(gate_up) != 3 or len(down) != 3:
        raise ValueError(
            f"gate_up must be [E, 2I, H] and down [E, H, I], not {gate_up} and {down}; "
            "stack the experts first"
        )
    count, hidden, intermediate = down
    if gate_up == (count, intermediate, hidden):
        raise ValueError(
            f"gate_up has shape {gate_up}, with only as many rows as down has columns; "
            "experts with no gate are not supported"
        )
    if gate_up != (expected := (count, 2 * intermediate, hidden)):
        raise ValueError(
            f"gate_up has shape {gate_up}, but down of shape {down} needs {expected}; "
            "they are [E, 2I, H] and [E, H, I]"
        )
    check_expert_sizes(count, hidden, intermediate)


def check_expert_weights(gate_up: MXFP4Tensor, down: MXFP4Tensor) -> None:
    for name, weights in ("gate_up", gate_up), ("down", down):
        if not isinstance(weights, MXFP4Tensor):
            raise TypeError(
                f"{name} must be an MXFP4Tensor, not {type(weights).__name__}; "
                "make one with mxfp4.quantize"
            )
        check_held_tensors(name, weights)
    check_expert_shapes(tuple(gate_up.shape), tuple(down.shape))
    check_device("down", down.device, gate_up.device)


def check_bias(
    name: str, bias: Tensor | None, shape: tuple[int, ...], device: torch.device
) -> None:
    """`shape` is the weights'."""
    if bias is None:
        return
    check_floats(name, bias)
    if bias.shape != shape[:2]:
        raise ValueError(f"{name} has shape {tuple(bias.shape)}, but must be {tuple(shape[:2])}")
    check_device(name, bias.device, device)


def check_ranks(ranks: object) -> None:
    if isinstance(ranks, bool) or not isinstance(ranks, int):
        raise TypeError(f"ranks must be an integer, not {ranks!r}")
    if ranks < 1:
        raise ValueError(f"ranks must be at least 1, not {ranks}")


def check_experts(experts: object) -> None:
    if not isinstance(experts, PackedExperts):
        raise TypeError(
            f"experts must be PackedExperts, not {type(experts).__name__}; "
            "make them with mxfp4.pack_experts(gate_up, down)"
        )


def _check_ids(ids: object) -> None:
    if not isinstance(ids, Tensor) or ids.dtype not in (torch.int32, torch.int64):
        kind = ids.dtype if isinstance(ids, Tensor) else type(ids).__name__
        raise TypeError(f"topk_ids must be an int32 or int64 tensor, not {kind}")


def check_gradient(gradient: Tensor, stack: Stack, ids: Tensor | None) -> None:
    check_floats("the gradient", gradient)
    check_held_tensors("the weight", stack.packed())
    check_device("the gradient", gradient.device, stack.codes.device)
    shape = (*gradient.shape[:-1], stack.shape[1])
    if ids is not None:
        _check_ids(ids)
        check_device("topk_ids", ids.device, stack.codes.device)
        shape = ids.numel(), stack.shape[1]
    if gradient.shape != shape:
        raise ValueError(f"the gradient has shape {tuple(gradient.shape)}, but must have {shape}")


def check_picks(x: Tensor, stack: Stack, ids: Tensor) -> None:
    hidden, device = stack.shape[2], stack.codes.device
    check_floats("x", x)
    if x.shape[-1:] != (hidden,):
        raise ValueError(f"x has shape {tuple(x.shape)}, but these experts need [..., {hidden}]")
    _check_ids(ids)
    if ids.ndim != x.ndim or ids.shape[:-1] != x.shape[:-1]:
        raise ValueError(
            f"topk_ids has shape {tuple(ids.shape)}, but x of shape {tuple(x.shape)} needs one "
            "row of picks for each token"
        )
    if math.prod(ids.shape) > LARGEST_DIMENSION:
        raise ValueError(f"topk_ids has shape {tuple(ids.shape)}, with over 2^29 picks; split it")
    check_device("x", x.device, device)
    check_device("topk_ids", ids.device, device)


def check_stacks(*stacks: Stack) -> None:
    for stack in stacks:
        check_held_tensors("the experts", stack.packed())


def check_moe(
    x: Tensor,
    experts: ExpertWeights,
    ids: Tensor,
    weights: Tensor,
    activations: Activations,
    rule: Rule,
) -> None:
    gate_up, down = experts.gate_up, experts.down
    check_activations(activations)
    check_rule(rule)
    check_picks(x, gate_up, ids)
    check_floats("topk_weights", weights)
    if weights.shape != ids.shape:
        raise ValueError(
            f"topk_weights has shape {tuple(weights.shape)}, but topk_ids has {tuple(ids.shape)}"
        )
    device = x.device
    check_device("topk_weights", weights.device, device)
    check_device("down", down.codes.device, device)
    # The biases are the caller's tensors, and saved experts may be damaged.
    check_expert_shapes(gate_up.shape, down.shape)
    check_bias("gate_up_bias", gate_up.bias, gate_up.shape, device)
    check_bias("down_bias", down.bias, down.shape, device)
