"""The emulator notices mistakes that are planted in the real kernels."""

from types import SimpleNamespace

import pytest
import torch

import mxfp4
from mxfp4._backends import gpu
from mxfp4._backends.entry import as_rows
from mxfp4._backends.gfx950.plans import FusedPlan, TiledPlan
from tests.backends.gfx950.emulator import faults

FUSED, TILED = FusedPlan(8, 4, 2, 1, 1), TiledPlan(1, 4, 8, 1)
# The plan, the file, the edit, and the fault.
MISTAKES = {
    "stores are not masked": (
        FUSED,
        ("gemm_fused.hip", "if (token >= work.count) return;", ""),
        faults.OutOfBounds,
    ),
    "loads are not masked": (
        FUSED,
        ("vectors.hpp", "row_exists & ", ""),
        faults.OutOfBounds,
    ),
    "scales are not stored": (
        FUSED,
        (
            "gemm_fused.hip",
            "if (Format::kHasScales) shared",
            "if (place.vector < 4) shared",
        ),
        faults.UnwrittenLds,
    ),
    "rounds share one buffer": (
        FUSED,
        ("gemm_fused.hip", "shared[stage]", "shared[0]"),
        faults.MissingBarrier,
    ),
    "no barrier before the sixth step": (
        TILED,
        (
            "gemm_tiled.hip",
            "barrier_without_waiting();",
            "if (kStep != 5) barrier_without_waiting();",
        ),
        (faults.MissingBarrier, faults.MissingWait),
    ),
    "the barrier comes before the wait": (
        TILED,
        ("gemm_tiled.hip", "need_now(codes_[kStep % kStages][kFeatureMfmas - 1]);", ""),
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
        return SimpleNamespace(data_ptr=lambda: address, new_empty=torch.empty), row_bytes

    monkeypatch.setattr(gpu, "as_rows", address_alone)
    with pytest.raises(RuntimeError, match="could not launch"):
        mxfp4.quantize(torch.randn(4, 128)[:, ::2])
    assert isinstance(hip.crashes.pop(), faults.OutOfBounds)
