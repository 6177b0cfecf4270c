"""`mxfp4 tune`, its file, and dispatch, on two made-up back ends whose plans set their speed."""

import json
import shutil
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
import torch

import mxfp4
from mxfp4 import _backends
from mxfp4._backends import reference
from mxfp4._backends.gemm import PARTIAL_SUM
from mxfp4._backends.reference import Reference
from mxfp4._backends.tuning import file
from mxfp4._core.errors import BuildError
from mxfp4._ops import prepared
from mxfp4._tools.bench import clocks, suites
from mxfp4._tools.cli import calls, main, tune
from tests.experts import Mixture, assert_close
from tests.support import answer, assert_right

CPU = torch.device("cpu")
RECORD = file.Record(20, 32, 64, "bfloat16", "mxfp4", "first", {"cost": 5, "fault": 0}, 5.0)
WRONG, UNWRITTEN, UNBUILDABLE, COARSE = 1, 2, 3, 4


@dataclass(frozen=True)
class Plan:
    cost: int
    fault: int = 0


class MadeUp(Reference):
    def __init__(self, name, plans, log):
        self.name, self.offered, self.log = name, plans, log

    def ranked(self, call):
        return self.offered

    def prepare(self, call, plan):
        if plan.fault == UNBUILDABLE:
            raise BuildError("no compiler")

        def multiply(operands, out):
            self.log.append((self.name, plan.cost))
            if plan.fault != UNWRITTEN:
                reference.run(call, operands, out)
            if plan.fault == WRONG:
                out[-1] += 1
            if plan.fault == COARSE:
                out *= 1.0005

        return multiply


@pytest.fixture(autouse=True)
def path(tmp_path, monkeypatch):
    path = tmp_path / "my tunings" / "réglages.json"
    path.parent.mkdir()
    monkeypatch.setenv("MXFP4_TUNING_FILE", str(path))
    monkeypatch.setattr(calls, "default_device", lambda: CPU)
    monkeypatch.setattr(prepared, "calls", {})
    return path


@pytest.fixture
def log(monkeypatch):
    """Each product's back end and cost. The clock reads that cost."""
    log = []
    first = [Plan(9), Plan(5), Plan(1, WRONG), Plan(2, UNWRITTEN), Plan(1, UNBUILDABLE)]
    backends = MadeUp("first", first, log), MadeUp("second", [Plan(8), Plan(4)], log), Reference()
    monkeypatch.setattr(_backends, "BACKENDS", {backend.name: backend for backend in backends})
    monkeypatch.setattr(clocks, "wall", lambda call: (call(), float(log[-1][1]))[1])
    return log


def taken(log, m=20, n=32, dtype=torch.bfloat16, **options):
    x, weight = torch.randn(m, 64, dtype=dtype), mxfp4.quantize(torch.randn(n, 64))
    log.clear()
    expected = answer(x, weight, activations=options.get("activations", "mxfp4"))
    assert_right(mxfp4.linear(x, weight, **options), expected)
    (only_product,) = log  # nothing is tuned inside a call
    return only_product


def test_the_fastest_right_plan_wins_and_is_dispatched(log, path, capsys):
    assert main(["tune", "--shapes", "20x32x64"]) == 0
    printed = capsys.readouterr()
    assert printed.err.count("gave a wrong answer") == 2
    assert "could not be built" in printed.err
    assert "2.25" in printed.out

    assert taken(log) == taken(log, m=30) == ("second", 4)
    assert taken(log, backend="first") == ("first", 5)
    for other in {"m": 33}, {"n": 48}, {"dtype": torch.half}, {"activations": "unquantized"}:
        assert taken(log, **other) == ("first", 9)

    assert main(["info", "--shape", "30x32x64", "33x32x64"]) == 0
    tuned, untuned = capsys.readouterr().out.split("33x32x64")
    assert all(text in tuned for text in ("second (cost=4", str(path), "M = 20"))
    assert all(text in untuned for text in ("first (cost=9", "planner"))


@pytest.mark.filterwarnings("error")
def test_a_tuned_plan_serves_fused_calls_where_it_is_offered(log, path, monkeypatch):
    file.add(path, file.device_key(CPU), [RECORD])
    zeros = torch.zeros(20, 32, dtype=torch.bfloat16)
    assert taken(log, residual=zeros) == ("first", 5)
    monkeypatch.setattr(_backends.BACKENDS["first"], "offered", [Plan(9)])
    assert taken(log, residual=zeros.float()) == ("first", 9)


def mixed(log, layer, tokens, top_k, **options):
    inputs = layer.inputs(tokens, top_k)
    log.clear()
    mode = options.get("activations", "unquantized")
    assert_close(
        mxfp4.moe(inputs[0], layer.pack(), *inputs[1:], **options),
        layer.answer(*inputs, mode),
        mode,
    )
    (only_call,) = log
    return only_call


def test_experts_are_tuned_for_each_bucket_of_picks(log, monkeypatch, capsys):
    monkeypatch.setattr(tune, "MOE_LAYERS", {"tiny": suites.MoeLayer(4, 2, 96, 64, True)})
    assert main(["tune", "--suite", "moe", "--tokens", "4", "50"]) == 0
    assert capsys.readouterr().err.count("gave a wrong answer") == 4
    layer = Mixture(4, 96, 64)
    for tokens, top_k in (4, 2), (3, 2), (50, 2), (30, 3):
        assert mixed(log, layer, tokens, top_k) == ("second", 4)
    for tokens, top_k in (2, 4), (5, 2), (70, 2):
        assert mixed(log, layer, tokens, top_k) == ("first", 9)
    assert mixed(log, layer, 4, 2, activations="fp8") == ("first", 9)
    assert mixed(log, Mixture(5, 96, 64), 4, 2) == ("first", 9)


@pytest.mark.parametrize("flags", [[], ["--rotation"]], ids=str)
def test_a_checkpoints_own_layers_and_experts_are_tuned(log, tmp_path, path, flags):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2, "head_dim": 32}
    sizes |= {"num_key_value_heads": 1, "num_hidden_layers": 1, "vocab_size": 32}
    sizes |= {"num_local_experts": 4, "num_experts_per_tok": 3, "dtype": torch.bfloat16}
    config = transformers.AutoConfig.for_model("gpt_oss", **sizes)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "float")
    assert main(["convert", str(tmp_path / "float"), str(tmp_path / "model"), *flags]) == 0
    assert main(["tune", "--model", str(tmp_path / "model"), "--tokens", "2"]) == 0
    records = file.read(path)[file.device_key(CPU)]
    assert {(r.experts, r.top_k, r.n) for r in records} == {(0, 1, 64), (0, 1, 32), (4, 3, 192)}
    model = mxfp4.from_pretrained(tmp_path / "model")
    log.clear()
    model(torch.tensor([[1, 2]]))
    assert log == [("second", 4)] * 5


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--suite", "moe", "--shapes", "1x32x32"], "only one of"),
        (["--suite", "decode", "--tokens", "4"], "--tokens is for"),
        (["--suite", "moe", "--tokens", "0"], "--tokens must"),
    ],
)
def test_flags_that_do_not_go_together(capsys, flags, message):
    with pytest.raises(SystemExit, match="2"):
        main(["tune", *flags])
    assert message in capsys.readouterr().err


def test_a_partial_sum_takes_the_plan_of_its_inputs_type(log, path):
    file.add(path, file.device_key(CPU), [RECORD])
    assert taken(log, out_dtype=PARTIAL_SUM) == ("first", 5)
    assert taken(log, out_dtype=PARTIAL_SUM, dtype=torch.half) == ("first", 9)
    assert taken(log, out_dtype=torch.float32) == ("first", 9)


def test_a_backward_pass_never_takes_the_forward_products_plan(log, path):
    file.add(path, file.device_key(CPU), [replace(RECORD, activations="unquantized")])
    x = torch.randn(20, 64, dtype=torch.bfloat16, requires_grad=True)
    mxfp4.linear(x, mxfp4.quantize(torch.randn(32, 64)), activations="unquantized").sum().backward()
    assert log == [("first", 5), ("first", 9)]


def test_the_real_back_ends(path, monkeypatch, capsys):
    monkeypatch.undo()
    monkeypatch.setenv("MXFP4_TUNING_FILE", str(path))
    flags = ["--activations", "unquantized", "--dtype", "fp16"]
    assert main(["tune", "--shapes", "3,48,96", "--candidates", "2", *flags]) == 0
    assert main(["info", "--shape", "3x48x96", *flags]) == 0
    assert f"from: {path}" in capsys.readouterr().out


@pytest.mark.parametrize(("activations", "cost"), [("fp8", 1), ("mxfp4", 9)])
def test_a_plan_is_held_to_its_modes_accuracy(log, path, activations, cost):
    _backends.BACKENDS["first"].offered = [Plan(9), Plan(1, COARSE)]
    flags = ["--activations", activations, "--dtype", "fp32"]
    assert main(["tune", "--shapes", "20x32x64", *flags]) == 0
    record = file.read(path)[file.device_key(CPU)][0]
    assert (record.backend, record.activations, record.plan["cost"]) == ("first", activations, cost)


def test_a_back_end_tuned_alone_does_not_displace_the_first(log, path):
    file.add(path, file.device_key(CPU), [replace(RECORD, backend="second", plan=vars(Plan(4)))])
    assert taken(log) == ("first", 9)
    assert taken(log, backend="second") == ("second", 4)


def test_nothing_is_stored_if_every_plan_is_wrong(log, path, capsys):
    for name in "first", "second":
        _backends.BACKENDS[name].offered = [Plan(1, WRONG)]
    assert main(["tune", "--shapes", "20x32x64"]) == 1
    assert "every plan for 20x32x64 was discarded" in capsys.readouterr().err
    assert not path.exists()


def document(version=1, device=None, **changes):
    devices = {device or file.device_key(CPU): [vars(RECORD) | changes]}
    return json.dumps({"format": "mxfp4-tuning", "version": version, "devices": devices}).encode()


UNREADABLE = {
    "empty": (b"", "damaged"),
    "truncated": (document()[:-9], "damaged"),
    "binary": (b"\x80\xff\x00" * 9, "damaged"),
    "nested": (b"[" * 200_000, "damaged"),
    "wrong-type": (document(m="20"), "damaged"),
    "unknown-dtype": (document(dtype="BFLOAT16"), "damaged.*dtype"),
    "no-time": (document(microseconds=float("nan")), "damaged.*microseconds"),
    "unknown-field": (document(colour=1), "damaged"),
    "another-program's": (b'{"version": 1}', "not an mxfp4 tuning file"),
    "newer": (document(version=4), "version 4"),
}
UNUSABLE = {
    "stale": (document(plan={"cost": 6, "fault": 0}), "stale"),
    "misspelt-back-end": (document(backend="frist"), "unknown back end 'frist'"),
    "another-device's": (document(device="cpu (abacus)"), "other devices.*abacus"),
}


@pytest.mark.parametrize("case", UNREADABLE | UNUSABLE)
def test_a_bad_file_is_passed_over_with_one_warning(log, path, case):
    contents, reason = (UNREADABLE | UNUSABLE)[case]
    path.write_bytes(contents)
    with pytest.warns(RuntimeWarning, match=reason) as caught:
        assert taken(log) == taken(log, m=21) == ("first", 9)
    assert len(caught) == 1
    assert path.read_bytes() == contents


@pytest.mark.parametrize("case", UNREADABLE)
def test_an_unreadable_file_is_replaced_only_when_asked(log, path, case, capsys):
    contents = UNREADABLE[case][0]
    path.write_bytes(contents)
    with pytest.raises(SystemExit):
        main(["tune", "--shapes", "20x32x64"])
    assert "--force" in capsys.readouterr().err
    assert (path.read_bytes(), log) == (contents, [])
    assert main(["tune", "--shapes", "20x32x64", "--force"]) == 0
    assert taken(log) == ("second", 4)


@pytest.mark.parametrize("case", UNUSABLE)
def test_tuning_keeps_the_records_that_it_was_not_asked_about(log, path, case):
    path.write_bytes(UNUSABLE[case][0])
    ((device, [old]),) = file.read(path).items()
    assert main(["tune", "--shapes", "4x16x32", "--force"]) == 0
    assert old in file.read(path)[device]


def test_an_unknown_back_end_does_not_spoil_the_other_records(log, path):
    file.add(path, file.device_key(CPU), [RECORD, replace(RECORD, backend="third")])
    with pytest.warns(RuntimeWarning, match="'third'"):
        assert taken(log) == ("first", 5)


def test_a_loop_of_links(log, path, capsys):
    path.symlink_to(path.name)
    with pytest.raises(SystemExit, match="2"):
        main(["tune", "--shapes", "20x32x64", "--force"])
    assert "symbolic links" in capsys.readouterr().err
    with pytest.raises(file.TuningFileError, match="symbolic links"):
        file.add(path, "GPU", [RECORD])
    with pytest.warns(RuntimeWarning, match="symbolic links"):
        assert taken(log) == ("first", 9)


def test_a_byte_order_mark_and_crlf_are_fine(log, path):
    path.write_bytes(b"\xef\xbb\xbf" + document().replace(b", ", b",\r\n"))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert taken(log) == ("first", 5)


def test_concurrent_writers_lose_nothing(path):
    records = [replace(RECORD, m=m) for m in range(1, 9)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda record: file.add(path, "GPU", [record]), records))
    assert file.read(path) == {"GPU": records}


def test_tuning_rewrites_format_1_with_the_same_records(log, path):
    shutil.copy(Path(__file__).parents[1] / "data" / "tuning-1.json", path)
    ((device, records),) = file.read(path).items()
    assert any("cta_splits" in record.plan for record in records)
    assert main(["tune", "--shapes", "4x16x32"]) == 0
    assert json.loads(path.read_bytes())["version"] == 3
    assert file.read(path)[device] == records


def test_a_cpu_call_leaves_cuda_alone_beside_gpu_records(log, path, monkeypatch):
    """Initialising CUDA would kill the workers that the process forks later."""
    path.write_bytes(document(device="NVIDIA H100 80GB HBM3 (132 processors)"))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "_lazy_init", lambda: pytest.fail("CUDA was initialised"))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert taken(log) == ("first", 9)
