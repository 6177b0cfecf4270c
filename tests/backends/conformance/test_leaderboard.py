import pytest
import torch

import mxfp4
from mxfp4._core.layouts import shuffle_scales
from mxfp4.leaderboard import custom_kernel, generate_input
from tests.support import TEST_SHAPES, answer, assert_right, assert_same_bytes

DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
pytestmark = pytest.mark.parametrize("device", DEVICES)


def test_input_is_what_the_task_describes(device):
    a, b, b_q, _, _ = data = generate_input(3, 48, 320, seed=5, device=device)
    assert [(t.dtype, t.shape) for t in data] == [
        (torch.bfloat16, (3, 320)),
        (torch.bfloat16, (48, 320)),
        (torch.float4_e2m1fn_x2, (48, 160)),
        (torch.float4_e2m1fn_x2, (48, 160)),
        (torch.float8_e8m0fnu, (256, 16)),
    ]
    q = mxfp4.quantize(b)
    assert_same_bytes(mxfp4.MXFP4Tensor(b_q, q.scales), q)
    assert torch.equal(generate_input(3, 48, 320, 5, device=device)[0], a)
    assert not torch.equal(generate_input(3, 48, 320, 6, device=device)[0], a)


@pytest.mark.parametrize(
    ("m", "n", "k"), [*TEST_SHAPES, (1, 16, 64), (64, 48, 2880), (3, 272, 192)]
)
def test_reads_neither_b_nor_the_padding(device, m, n, k):
    a, b, b_q, b_shuffle, b_scales = generate_input(m, n, k, seed=1, device=device)
    expected = answer(a, mxfp4.quantize(b))
    clean = custom_kernel((a, b, b_q, b_shuffle, b_scales))
    assert clean.dtype == torch.bfloat16
    assert_right(clean, expected)

    padding = shuffle_scales(torch.ones(n, k // 32, device=device), 256) == 0
    b.fill_(torch.nan)
    for junk in 255, 200:
        b_scales.view(torch.uint8)[padding] = junk
        assert torch.equal(custom_kernel((a, b, b_q, b_shuffle, b_scales)), clean)


def test_keeps_nothing_between_calls(device):
    data = generate_input(16, 64, 512, seed=0, device=device)
    for seed in range(1, 4):
        for old, new in zip(data, generate_input(16, 64, 512, seed, device=device), strict=True):
            old.view(torch.uint8).copy_(new.view(torch.uint8))
        assert_right(custom_kernel(data), answer(data[0], mxfp4.quantize(data[1])))


def test_bad_input(device):
    a, b, b_q, b_shuffle, b_scales = generate_input(4, 32, 128, seed=0, device=device)
    with pytest.raises(ValueError, match="N = 20"):
        generate_input(4, 20, 128, seed=0)
    with pytest.raises(TypeError, match="five tensors"):
        custom_kernel((a, b))
    with pytest.raises(TypeError, match="B_shuffle must be"):
        custom_kernel((a, b, b_q, b, b_scales))
    with pytest.raises(ValueError, match=r"\(256, 8\), not \(32, 8\)"):
        custom_kernel((a, b, b_q, b_shuffle, b_scales[:32]))
    with pytest.raises(ValueError, match=r"needs \[\.\.\., 128\]"):
        custom_kernel((a[:, :64], b, b_q, b_shuffle, b_scales))
