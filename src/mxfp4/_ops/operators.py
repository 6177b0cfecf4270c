"""`linear` and `quantize` as torch operators, for torch.compile and torch.export.

Ordinary calls never come here, because the dispatcher costs more than a launch. A traced call
becomes one opaque node, which makes the ordinary call, with all its checks, when the graph runs.

Exported programs record these schemas, so an argument may be appended with a default, but never
changed.
"""

from typing import Any

import torch
from torch import Tensor

from mxfp4._backends.gemm import PARTIAL_SUM
from mxfp4._core.format import BLOCK
from mxfp4._core.layouts import LAYOUTS
from mxfp4._core.tensor import MXFP4Tensor, PackedWeight
from mxfp4._ops import checks
from mxfp4._ops.linear import linear
from mxfp4._ops.quantize import quantize

_library = torch.library.Library("mxfp4", "DEF")  # type: ignore[no-untyped-call]


def _register(schema: str, real: Any, fake: Any) -> None:
    name = f"mxfp4::{schema.partition('(')[0]}"
    torch.library.define(
        name, schema[schema.index("(") :], lib=_library, tags=[torch.Tag.pt2_compliant_tag]
    )
    torch.library.impl(name, "default", real, lib=_library)
    torch.library.register_fake(name, fake, lib=_library)


def _linear(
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
    is_partial: bool = False,
) -> Tensor:
    return linear(
        x if x_scales is None else MXFP4Tensor(x, x_scales, rotation=rotation),
        PackedWeight._wrap(codes, scales, (n, k), LAYOUTS[layout], rotation),
        bias,
        activations=activations,
        rule=rule,
        out_dtype=PARTIAL_SUM if is_partial else out_dtype,
        backend=backend,
    )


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
    return x.new_empty((*x.shape[:-1], n), dtype=out_dtype)


def _quantize(x: Tensor, rule: Any, rotation: Any, backend: str | None) -> tuple[Tensor, Tensor]:
    quantized = quantize(x, rule, rotation=rotation, backend=backend)
    return quantized.codes.contiguous(), quantized.scales.contiguous()


def _fake_quantize(x: Tensor, *options: object) -> tuple[Tensor, Tensor]:
    *leading, k = x.shape
    checks.check_blocks("x", x.shape[-1:])
    codes = x.new_empty((*leading, k // 2), dtype=torch.uint8)
    return codes, x.new_empty((*leading, k // BLOCK), dtype=torch.uint8)


_register(
    "linear(Tensor x, Tensor? x_scales, Tensor codes, Tensor scales, Tensor? bias, SymInt n, "
    "SymInt k, ScalarType out_dtype, str layout, str? rotation, str activations, str rule, "
    "str? backend, bool is_partial=False) -> Tensor",
    _linear,
    _fake_linear,
)
_register(
    "quantize(Tensor x, str rule, str? rotation, str? backend) -> (Tensor, Tensor)",
    _quantize,
    _fake_quantize,
)
