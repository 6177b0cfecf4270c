"""The emulator notices mistakes that are planted in the real kernels."""

from types import SimpleNamespace

import pytest
import torch

import mxfp4
from mxfp4._backends import gpu
from mxfp4._backends.entry import as_rows
from mxfp4._backends.gfx950.planner import TILINGS
from mxfp4._backends.gfx950.plans import FusedPlan
from tests.backends.gfx950.emulator import faults

FUSED, TILED = FusedPlan(8, 4, 2, 1, 1), TILINGS[0]
# The plan, the file, the edit, and the fault.
MISTAKES = {
    "stores are not masked": (
        FUSED,
        ("output.hpp", "token < operands.x.tokens && ", ""),
        faults.OutOfBounds,
    ),
    "loads are not masked": (
        FUSED,
        ("quantizer.hpp", "token < tokens_ && ", ""),
        faults.OutOfBounds,
    ),
    "scales are not stored": (
        FUSED,
        (
            "gemm_fused.hip",
            "    shared.scales[place",
            "    if (place.vector < 4) shared.scales[place",
        ),
        faults.UnwrittenLds,
    ),
    "rounds share one buffer": (
        FUSED,
        ("gemm_fused.hip", "shared[stage]", "shared[0]"),
        faults.MissingBarrier,
    ),
    "no barrier before the last k-tile": (
        TILED,
        ("gemm_tiled.hip", "    barrier();", "    if (!is_last) barrier();"),
        faults.MissingBarrier,
    ),
    "the barrier comes before the wait": (
        TILED,
        ("builtins.hpp", '__builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup", "local");', ""),
        ("gemm_tiled.hip", "await_copies();", ""),
        (faults.MissingBarrier, faults.MissingWait),
    ),
    "MFMAs may sink into the stores": (
        FUSED,
        ("gemm_fused.hip", "need_now(sums);", ""),
        faults.InactiveLanes,
    ),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_mistake(install, hip, edit_kernels, mistake):
    plan, *edits, fault = MISTAKES[mistake]
    for edit in edits:
        edit_kernels(*edit)
    install(choose=lambda plans: plan)
    weight = mxfp4.pack(mxfp4.quantize(torch.randn(64, 768), backend="reference"))
    with pytest.raises(RuntimeError, match="could not launch"):
        mxfp4.linear(torch.randn(5, 768).bfloat16(), weight)
    assert isinstance(hip.crashes.pop(), fault)


def test_a_temporary_that_is_freed_before_the_launch(install, hip, monkeypatch):
    install()

    def address_alone(*arguments):
        rows, row_bytes = as_rows(*arguments)
        address = rows.data_ptr()
        return SimpleNamespace(data_ptr=lambda: address), row_bytes

    monkeypatch.setattr(gpu, "as_rows", address_alone)
    with pytest.raises(RuntimeError, match="could not launch"):
        mxfp4.quantize(torch.randn(4, 128)[:, ::2])
    assert isinstance(hip.crashes.pop(), faults.OutOfBounds)
