"""The first-use check's trials for experts."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from mxfp4._backends.moe import Layer, Mix, Moe, describe_layer
from mxfp4._backends.reference import Reference
from mxfp4._core.accuracy import MOE_TOLERANCES
from mxfp4._core.experts import Stack, SwiGLU, stack_of
from mxfp4._core.format import Activations, encode
from mxfp4._core.layouts import Layout
from mxfp4._core.rotation import HADAMARD
from mxfp4._core.tensor import PackedWeight

_CPU = torch.device("cpu")
_EXPERTS, _HIDDEN, _INTERMEDIATE, _TOP_K = 3, 288, 96, 2
_TOKENS = (2, 37)  # too few to sort, and enough for an expert to have two tiles
_GLU = SwiGLU(alpha=1.702, limit=1.5, up_offset=1.0)


def _run(prepare: Callable[[Moe], Mix], layer: Layer, inputs: list[Tensor]) -> Tensor:
    x, ids, weights = (tensor.to(layer.down.codes.device) for tensor in inputs)
    out = torch.zeros_like(x)
    prepare(describe_layer(layer, x, ids, weights))(
        x, (layer.gate_up, layer.down), ids, weights, out
    )
    return out.to(_CPU, torch.float64)


def moe_faults(
    prepare: Callable[[Moe], Mix], layout: Layout, device: torch.device, activations: Activations
) -> Iterator[str]:
    """Compares small rotated layers, with biases and skipped picks, with the reference's."""
    generator = torch.Generator(_CPU).manual_seed(0)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device=_CPU)

    def here_and_there(n: int, k: int) -> Iterator[Stack]:
        packed = layout.pack(*encode(normal(_EXPERTS * n, k) / k**0.5, "even"))
        tensors = *packed, normal(_EXPERTS, n).bfloat16()
        for codes, scales, bias in ((t.to(place) for t in tensors) for place in (_CPU, device)):
            weight = PackedWeight._wrap(codes, scales, (_EXPERTS * n, k), layout, HADAMARD)
            yield stack_of(weight, bias, _EXPERTS)

    gate_up, down = (
        here_and_there(2 * _INTERMEDIATE, _HIDDEN),
        here_and_there(_HIDDEN, _INTERMEDIATE),
    )
    here, there = (
        Layer(first, second, False, _GLU, activations, "even")
        for first, second in zip(gate_up, down, strict=True)
    )
    for tokens in _TOKENS:
        ids = torch.randint(-1, _EXPERTS + 1, (tokens, _TOP_K), generator=generator, device=_CPU)
        ids[:, 0] = 1
        inputs = [normal(tokens, _HIDDEN).bfloat16(), ids, normal(tokens, _TOP_K).exp()]
        expected, actual = _run(Reference().prepare_moe, here, inputs), _run(prepare, there, inputs)
        error = float(((actual - expected).norm(dim=1) / expected.norm(dim=1)).max())
        if not error <= MOE_TOLERANCES[activations]:
            yield f"its experts had a relative error of {error:.1e} on {tokens} tokens"
