"""Tensors of more than 4 GiB. Only the workgroup at the far end runs, so only its pages exist."""

import pytest
import torch

import mxfp4
from mxfp4._backends.gfx950.plans import FusedPlan, TiledPlan
from mxfp4._core.layouts import SHUFFLED
from tests.support import answer, assert_right, assert_same_bytes

# Tiles are dealt to dies in runs, so if their number is a multiple of 8, the last is dealt last.
PLANS = {"fused": FusedPlan(32, 8, 1, 2, 1), "tiled": TiledPlan(1, 4, 4, 1)}


@pytest.fixture(autouse=True)
def _untouched_memory(hip, monkeypatch):
    monkeypatch.setattr(torch.utils.deterministic, "fill_uninitialized_memory", False)


def ending_in(tail, rows):
    whole = tail.new_empty((rows, tail.shape[1]))
    whole[-len(tail) :] = tail
    return whole


@pytest.mark.parametrize("family", PLANS)
@pytest.mark.parametrize(
    ("m", "n", "k"),
    [(9 << 20, 32, 256), (32, 17 << 20, 512), (9 << 12, 1 << 16, 256)],
    ids=["x", "weight", "out"],
)
def test_linear(install, hip, family, m, n, k):
    install(choose=lambda plans: PLANS[family])
    hip.choose_workgroups = lambda count: range(max(0, count - k // 256), count)
    x = torch.randn(32, k).bfloat16()
    q = mxfp4.quantize(torch.randn(32, k), backend="reference")
    codes, scales = (ending_in(part, n) for part in SHUFFLED.pack(q.codes, q.scales))
    weight = mxfp4.PackedWeight._wrap(codes, scales, (n, k), SHUFFLED)
    assert_right(mxfp4.linear(ending_in(x, m), weight)[-32:, -32:], answer(x, q))


def test_quantize(install, hip):
    install()
    hip.choose_workgroups = lambda count: [count - 1]
    x = torch.randn(32, 256).bfloat16()
    q = mxfp4.quantize(ending_in(x, 9 << 20))
    tail = mxfp4.MXFP4Tensor(q.codes[-32:], q.scales[-32:])
    assert_same_bytes(tail, mxfp4.quantize(x, backend="reference"))
