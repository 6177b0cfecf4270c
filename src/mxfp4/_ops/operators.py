"""The calls as torch operators, for autograd, torch.compile and torch.export.

Ordinary calls never come here, because the dispatcher costs more than a launch. A traced call
becomes one opaque node, which makes the ordinary call, with all its checks, when the graph runs.
The products that serve a model then bypass the dispatcher too, as shortcuts.py describes.

Exported programs record these schemas, so an argument may be appended with a default, but never
changed.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from mxfp4._backends.call import Call
from mxfp4._backends.gemm import PARTIAL_SUM
from mxfp4._core.experts import ExpertWeights, Stack
from mxfp4._core.format import BLOCK
from mxfp4._core.layouts import LAYOUTS
from mxfp4._core.norm import RMSNorm
from mxfp4._core.tensor import MXFP4Tensor, PackedWeight
from mxfp4._ops import checks, gradients, shortcuts
from mxfp4._ops.dispatched import gate_from
from mxfp4._ops.graph.inductor import PASS
from mxfp4._ops.grouped import grouped_linear
from mxfp4._ops.moe import checked_call
from mxfp4._ops.quantize import quantize

_WEIGHTS = "Tensor codes, Tensor scales, SymInt[] shape, str layout, str? rotation"
_OPTIONS = "str activations, str rule, str? backend"
_GRADIENT_OPTIONS = "ScalarType? dtype=None, str? backend=None"
_PRODUCT = (
    "Tensor x, Tensor? x_scales, Tensor codes, Tensor scales, Tensor? bias, SymInt n, SymInt k, "
    f"ScalarType out_dtype, str layout, str? rotation, {_OPTIONS}, bool is_partial"
)
# With no alpha there is no gate. With one it is SwiGLU, unless `_GATE` names another kind.
_FUSION = "Tensor? gain, float eps, float? alpha, float? limit, float up_offset, Tensor? residual"
_GATE = "str? gate=None, float[]? gate_constants=None"
_PRODUCT_COUNT = len(_PRODUCT.split(","))
_FUSED_COUNT = _PRODUCT_COUNT + len(_FUSION.split(","))
_library = torch.library.Library("mxfp4", "DEF")  # type: ignore[no-untyped-call]


class _Described(NamedTuple):
    """In place of an implementation, for an operator that is one prepared call."""

    describe: shortcuts.Describe


def register(schema: str, real: Any, fake: Any, derivative: tuple[Any, Any] | str | None) -> None:
    """`derivative` is torch's `setup_context` and `backward`, or else why there is none."""
    name = f"mxfp4::{schema.partition('(')[0]}"
    torch.library.define(
        name, schema[schema.index("(") :], lib=_library, tags=[torch.Tag.pt2_compliant_tag]
    )
    if isinstance(real, _Described):
        operator = getattr(torch.ops.mxfp4, name.partition("::")[2]).default
        real = shortcuts.implement(operator, real.describe)
    torch.library.impl(name, "default", real, lib=_library)
    torch.library.register_fake(name, fake, lib=_library)

    def refuse(*gradients: object) -> None:
        raise RuntimeError(derivative)

    if derivative:
        save, backward = (None, refuse) if isinstance(derivative, str) else derivative
        torch.library.register_autograd(name, backward, setup_context=save, lib=_library)


def _product(
    x: Tensor,
    x_scales: Tensor | None,
    codes: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    n: int,
    k: int,
    out_dtype: torch.dtype,
    layout: str,
    rotation: Any,
    activations: Any,
    rule: Any,
    backend: str | None,
    is_partial: bool,
) -> tuple[Any, ...]:
    """From the arguments of the operator `linear`, those of `checks.check_linear`."""
    return (
        x if x_scales is None else MXFP4Tensor(x, x_scales, rotation=rotation),
        PackedWeight._wrap(codes, scales, (n, k), LAYOUTS[layout], rotation),
        bias,
        activations,
        rule,
        PARTIAL_SUM if is_partial else out_dtype,
    )


def _linear(*arguments: Any) -> Call:
    return checks.check_linear(*_product(*arguments))


def _fake_linear(
    x: Tensor,
    x_scales: Tensor | None,
    codes: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    n: int,
    k: int,
    out_dtype: torch.dtype,
    *options: object,
) -> Tensor:
    PASS.install()  # a product is being traced
    return x.new_empty((*x.shape[:-1], n), dtype=out_dtype)


def _fused_linear(*arguments: Any, down: tuple[PackedWeight, Tensor | None] | None = None) -> Call:
    gain, eps, alpha, limit, up_offset, residual, *gate = arguments[_PRODUCT_COUNT:]
    product = _product(*arguments[:_PRODUCT_COUNT])
    norm = None if gain is None else RMSNorm(gain, eps)
    glu = gate_from(alpha, limit, up_offset, *gate)
    return checks.check_fused(*product, norm, glu, residual, down)  # type: ignore[call-arg]


def _fake_fused_linear(*arguments: Any) -> Tensor:
    _, _, alpha, *_ = arguments[_PRODUCT_COUNT:]
    *leading, n = (sums := _fake_linear(*arguments)).shape
    return sums if alpha is None else sums.new_empty((*leading, n // 2))


def _chain(*arguments: Any) -> Call:
    codes, scales, bias, n, k, layout, rotation, *gate = arguments[_FUSED_COUNT:]
    weight = PackedWeight._wrap(codes, scales, (n, k), LAYOUTS[layout], rotation)
    return _fused_linear(*arguments[:_FUSED_COUNT], *gate, down=(weight, bias))


def _fake_chain(*arguments: Any) -> Tensor:
    _, _, _, n, *_ = arguments[_FUSED_COUNT:]
    gated = _fake_fused_linear(*arguments)
    return gated.new_empty((*gated.shape[:-1], n))


def _gradient_options(
    dtype: torch.dtype | None = None, backend: str | None = None
) -> tuple[torch.dtype, str | None]:
    return dtype or torch.float32, backend


def _input_gradient(
    gradient: Tensor, codes: Tensor, scales: Tensor, n: int, k: int, *rest: Any
) -> Tensor:
    return _picks_gradient(gradient, None, codes, scales, [1, n, k], *rest)


def _fake_input_gradient(
    gradient: Tensor, codes: Tensor, scales: Tensor, n: int, k: int, *rest: Any
) -> Tensor:
    return _fake_picks_gradient(gradient, None, codes, scales, [1, n, k], *rest)


def _quantize(x: Tensor, rule: Any, rotation: Any, backend: str | None) -> tuple[Tensor, Tensor]:
    quantized = quantize(x, rule, rotation=rotation, backend=backend)
    return quantized.codes.contiguous(), quantized.scales.contiguous()


def _fake_quantize(x: Tensor, *options: object) -> tuple[Tensor, Tensor]:
    *leading, k = x.shape
    checks.check_blocks("x", x.shape[-1:])
    codes = x.new_empty((*leading, k // 2), dtype=torch.uint8)
    return codes, x.new_empty((*leading, k // BLOCK), dtype=torch.uint8)


def _stack_schema(name: str) -> str:
    return (
        f"Tensor {name}_codes, Tensor {name}_scales, Tensor? {name}_bias, SymInt[] {name}_shape, "
        f"str {name}_layout, str? {name}_rotation"
    )


def _stack(codes: Tensor, scales: Tensor, bias: Tensor | None, shape: Any, *form: Any) -> Stack:
    return Stack(codes, scales, bias, tuple(shape), *form)


def _moe(x: Tensor, ids: Tensor, weights: Tensor, *rest: Any) -> Call:
    fields = len(Stack._fields)
    gate_up, down = _stack(*rest[:fields]), _stack(*rest[fields : 2 * fields])
    interleaved, alpha, limit, up_offset, activations, rule, _, *optional = rest[2 * fields :]
    glu: Any = gate_from(alpha, limit, up_offset, *optional[:2])
    experts = ExpertWeights(gate_up, down, interleaved, glu, *optional[2:])
    checks.check_ranks(experts.ranks)
    checks.check_moe(x, experts, ids, weights, activations, rule)
    return checked_call(x, experts, ids, weights, activations, rule)


def _fake_moe(x: Tensor, *rest: Any) -> Tensor:
    return x.new_empty(x.shape)


def _grouped_linear(
    x: Tensor, ids: Tensor, codes: Tensor, scales: Tensor, shape: list[int], *rest: Any
) -> Tensor:
    layout, rotation, *options = rest
    return grouped_linear(x, _stack(codes, scales, None, shape, layout, rotation), ids, *options)


def _fake_grouped_linear(
    x: Tensor, ids: Tensor, codes: Tensor, scales: Tensor, shape: list[int], *rest: Any
) -> Tensor:
    return x.new_empty((ids.numel(), shape[1]), dtype=torch.float32)


def _picks_gradient(
    gradient: Tensor,
    ids: Tensor | None,
    codes: Tensor,
    scales: Tensor,
    shape: list[int],
    *rest: Any,
) -> Tensor:
    layout, rotation, *options = rest
    stack = _stack(codes, scales, None, shape, layout, rotation)
    return gradients.input_gradient(gradient, stack, ids, *_gradient_options(*options))


def _fake_picks_gradient(
    gradient: Tensor,
    ids: Tensor | None,
    codes: Tensor,
    scales: Tensor,
    shape: list[int],
    *rest: Any,
) -> Tensor:
    dtype, _ = _gradient_options(*rest[2:])
    return gradient.new_empty((*gradient.shape[:-1], shape[2]), dtype=dtype)


register(
    f"linear({_PRODUCT}=False) -> Tensor", _Described(_linear), _fake_linear, gradients.OF_LINEAR
)
register(
    f"fused_linear({_PRODUCT}, {_FUSION}, {_GATE}) -> Tensor",
    _Described(_fused_linear),
    _fake_fused_linear,
    "this graph of mxfp4.linear was traced without gradients; trace it again with them",
)
# Only the pass that fuses graphs makes this one. The output's type and the residual are down's.
register(
    f"chain({_PRODUCT}, {_FUSION}, Tensor down_codes, Tensor down_scales, Tensor? down_bias, "
    f"SymInt down_n, SymInt down_k, str down_layout, str? down_rotation, {_GATE}) -> Tensor",
    _Described(_chain),
    _fake_chain,
    "this graph of mxfp4.linear was compiled without gradients; compile it again with them",
)
register(
    "input_gradient(Tensor gradient, Tensor codes, Tensor scales, SymInt n, SymInt k, str layout, "
    f"str? rotation, {_GRADIENT_OPTIONS}) -> Tensor",
    _input_gradient,
    _fake_input_gradient,
    "mxfp4.linear has no second derivative",
)
register(
    "quantize(Tensor x, str rule, str? rotation, str? backend) -> (Tensor, Tensor)",
    _quantize,
    _fake_quantize,
    None,  # its results are integers
)
register(
    f"moe(Tensor x, Tensor topk_ids, Tensor topk_weights, {_stack_schema('gate_up')}, "
    f"{_stack_schema('down')}, bool interleaved, float alpha, float? limit, float up_offset, "
    f"{_OPTIONS}, {_GATE}, int ranks=1) -> Tensor",
    _Described(_moe),
    _fake_moe,
    "this graph of mxfp4.moe was traced without gradients; trace it again with them",
)
register(
    f"grouped_linear(Tensor x, Tensor ids, {_WEIGHTS}, {_OPTIONS}) -> Tensor",
    _grouped_linear,
    _fake_grouped_linear,
    gradients.OF_GROUPED_LINEAR,
)
register(
    f"picks_gradient(Tensor gradient, Tensor ids, {_WEIGHTS}, {_GRADIENT_OPTIONS}) -> Tensor",
    _picks_gradient,
    _fake_picks_gradient,
    "mxfp4.moe has no second derivative",
)
