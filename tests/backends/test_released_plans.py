"""The plans in earlier releases' tuning files are still offered.

Commit c10342b wrote the files of version 1, and commit 89fb403 that of version 2. Only the times in
tuning-1.json were measured.
"""

import json
from pathlib import Path

import pytest
import torch

from mxfp4._backends import BACKENDS, for_target
from mxfp4._backends.call import Call
from mxfp4._backends.gemm import Gemm
from mxfp4._backends.tuning import dispatch, file

DATA = Path(__file__).parents[1] / "data"


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("name", "targets"),
    [
        ("tuning-1.json", {"hopper": "sm_90", "triton": "sm_90"}),
        ("tuning-1-gfx950.json", {"gfx950": "gfx950", "triton": "gfx950", "cpu": None}),
        ("tuning-2.json", {"hopper": "sm_90", "gfx950": "gfx950", "triton": "gfx950", "cpu": None}),
    ],
)
def test_each_record_names_a_plan_that_is_offered(name, targets, monkeypatch):
    ((device, records),) = file.read(DATA / name).items()
    monkeypatch.setenv("MXFP4_TUNING_FILE", str(DATA / name))
    monkeypatch.setattr(file, "device_key", lambda _: device)
    assert {record.backend for record in records} == targets.keys()
    for record in records:
        backend, target = BACKENDS[record.backend], targets[record.backend]
        backend = type(backend)(target) if target else backend
        sizes = record.m, record.n, record.k
        call = Call(Gemm.dense(*sizes, torch.device("cpu"), activations=record.activations))
        assert dispatch.find(backend, call).record == record


def test_gfx950s_largest_tile_is_still_found(tmp_path):
    document = json.loads((DATA / "tuning-2.json").read_text())
    (records,) = document["devices"].values()
    records[:] = [record for record in records if "token_waves" in record["plan"]]
    records[0]["plan"] |= {"feature_waves": 4, "wave_token_pairs": 4}
    (path := tmp_path / "tuning.json").write_text(json.dumps(document))
    ((record,),) = file.read(path).values()
    call = Call(Gemm.dense(record.m, record.n, record.k, torch.device("cpu")))
    (plan,) = (plan for plan in for_target("gfx950").plans(call) if vars(plan) == record.plan)
    assert (plan.tokens, plan.features) == (256, 256)
