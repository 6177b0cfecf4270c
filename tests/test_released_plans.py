"""Plans that the released version's planners offered, and its tuning file recorded, still exist.

The file's times are placeholders. test_tuning.py has the same test for records from an H100.
"""

from pathlib import Path

import pytest
import torch

from mxfp4._backends import BACKENDS
from mxfp4._backends.gemm import Gemm
from mxfp4._backends.gfx950.plans import FusedPlan, TiledPlan
from mxfp4._backends.gpu import GpuBackend
from mxfp4._backends.tuning import dispatch, file

PATH = Path(__file__).parent / "data" / "tuning-1-gfx950.json"


@pytest.mark.parametrize("name", ["gfx950", "triton", "cpu"])
def test_format_1_names_plans_that_are_offered(name, monkeypatch):
    backend = BACKENDS[name]
    ((device, records),) = file.read(PATH).items()
    monkeypatch.setenv("MXFP4_TUNING_FILE", str(PATH))
    monkeypatch.setattr(file, "device_key", lambda _: device)
    if isinstance(backend, GpuBackend):
        monkeypatch.setattr(backend, "chip", lambda _: backend.targets["gfx950"])
    kinds = set()
    for record in (record for record in records if record.backend == name):
        sizes = record.m, record.n, record.k
        gemm = Gemm.dense(*sizes, torch.device("cpu"), activations=record.activations)
        tuned = dispatch.find(backend, gemm)
        assert tuned.record == record
        kinds.add(type(tuned.plan))
    assert kinds == {FusedPlan, TiledPlan} if name == "gfx950" else len(kinds) == 1
