"""The first-use check's trials of dequantising, and of quantising rotated or transposed."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product

import torch
from torch import Tensor

from mxfp4._core.format import BLOCK, BLOCK_BYTES, FLOAT_DTYPES, Rule, encode
from mxfp4._core.rotation import HADAMARD, rotate
from mxfp4._core.tensor import MXFP4Tensor

_CPU = torch.device("cpu")
_QUANTIZED_SHAPE = 2, 136, 5 * BLOCK


def dequantizer_faults(
    dequantize: Callable[[MXFP4Tensor, torch.dtype], Tensor | None],
    device: torch.device,
    generator: torch.Generator,
) -> Iterator[str]:
    """Tries each scale, on enough random codes to meet them all. Even a zero's sign must match."""
    draw = partial(torch.randint, generator=generator, device=_CPU, dtype=torch.uint8)
    rows, blocks = 257, 5
    codes = draw(256, (rows, blocks * BLOCK_BYTES))
    scales = (torch.arange(rows * blocks, device=_CPU) % 256).to(torch.uint8).view(rows, blocks)
    for rotation, dtype in product((None, HADAMARD), FLOAT_DTYPES):
        x = MXFP4Tensor(codes, scales, rotation=rotation)
        if (result := dequantize(x.to(device), dtype)) is None:
            continue
        actual, expected = result.to(_CPU), x._decoded(dtype)
        is_same = (actual == expected) & (actual.signbit() == expected.signbit())
        if wrong := int((~(is_same | actual.isnan() & expected.isnan())).sum()):
            kind = f"rotated {dtype}" if rotation else dtype
            yield f"its dequantiser got {wrong} of {expected.numel()} {kind} values wrong"


def quantizer_faults(
    quantize: Callable[[Tensor, Rule, bool], MXFP4Tensor | None],
    device: torch.device,
    generator: torch.Generator,
) -> Iterator[str]:
    """These forms round as the plain one does, so this tries only how they load and rotate."""
    values = torch.randn(_QUANTIZED_SHAPE, generator=generator, dtype=torch.float32, device=_CPU)
    values[1, 100, 70] = torch.nan
    forms = {
        "rotated": (True, False),
        "transposed": (False, True),
        "rotated transposed": (True, True),
    }
    for (name, (rotates, is_transposed)), dtype in product(forms.items(), FLOAT_DTYPES):
        x = values.to(dtype)
        stored = x.mT.contiguous().to(device).mT if is_transposed else x.to(device)
        actual = quantize(stored, "even", rotates)
        assert actual
        expected = encode(rotate(x) if rotates else x, "even")
        if not all(map(torch.equal, (actual.codes.to(_CPU), actual.scales.to(_CPU)), expected)):
            yield f"its quantiser got a {name} {dtype} tensor wrong"
