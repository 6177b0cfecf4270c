import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mxfp4._core.layouts import LAYOUTS, shuffle_codes, shuffle_scales


def grid(rows, columns):
    return torch.meshgrid(torch.arange(rows), torch.arange(columns), indexing="ij")


def test_codes_are_where_the_task_says():
    codes = torch.randint(256, (48, 96), dtype=torch.uint8)
    n, j = grid(*codes.shape)
    offsets = n // 16 * 16 * 96 + j // 16 * 256 + n % 16 * 16 + j % 16
    assert torch.equal(shuffle_codes(codes).flatten()[offsets], codes)


def test_scales_are_where_the_task_says():
    scales = torch.randint(256, (300, 90), dtype=torch.uint8)
    shuffled = shuffle_scales(scales, 256)
    assert shuffled.shape == (512, 96)
    r, c = grid(*scales.shape)
    offsets = r // 32 * 32 * 96 + c // 8 * 256 + c % 4 * 64 + r % 16 * 4
    offsets += c // 4 % 2 * 2 + r // 16 % 2
    assert torch.equal(shuffled.flatten()[offsets], scales)


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@given(n=st.integers(0, 100), blocks=st.integers(0, 30))
def test_unpack_inverts_pack(layout, n, blocks):
    plain = [torch.randint(256, (n, width), dtype=torch.uint8) for width in (16 * blocks, blocks)]
    packed = layout.pack(*plain)
    assert tuple(t.shape for t in packed) == layout.shapes(n, 32 * blocks)
    assert all(map(torch.equal, layout.unpack(*packed, n, 32 * blocks), plain))
