from pathlib import Path

import pytest
import torch

import mxfp4
from tests.support import assert_same_bytes

DATA = Path(__file__).parents[1] / "data"


def test_public_names():
    public = {name for name in vars(mxfp4) if not name.startswith("_")}
    assert public == set(mxfp4.__all__)


def test_native_dtypes_are_reinterpreted():
    q = mxfp4.quantize(torch.randn(3, 64))
    native = q.codes.view(torch.float4_e2m1fn_x2), q.scales.view(torch.float8_e8m0fnu)
    assert_same_bytes(mxfp4.MXFP4Tensor(*native), q)


def test_a_packed_weight_shares_no_memory():
    q = mxfp4.quantize(torch.randn(32, 256))
    packed, before = mxfp4.pack(q), q.dequantize()
    q.codes.zero_()
    packed.unpack().scales.zero_()
    assert torch.equal(packed.unpack().dequantize(), before)
    assert packed.nbytes == 32 * 256 * 4.25 / 8
    assert repr(packed) == "PackedWeight(shape=(32, 256), device='cpu')"


def test_files_in_format_1_open():
    saved = torch.load(DATA / "format-1.pt", weights_only=True)
    codes = (torch.arange(20 * 48) % 251).to(torch.uint8).view(20, 48)
    scales = (torch.arange(20 * 3) + 100).to(torch.uint8).view(20, 3)
    assert set(saved) == {"tensor", "plain", "shuffled"}
    for weight in saved.values():
        assert_same_bytes(mxfp4.pack(weight).unpack(), mxfp4.MXFP4Tensor(codes, scales))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "upgrade mxfp4"),
        ({"layout": "unheard-of"}, "upgrade mxfp4"),
        ({"shape": (64, 64)}, r"shape \(64, 64\) needs"),
    ],
)
def test_newer_or_damaged_state_is_refused(change, message):
    packed = mxfp4.pack(mxfp4.quantize(torch.randn(4, 64)))
    with pytest.raises(ValueError, match=message):
        packed.__setstate__(packed.__getstate__() | change)
