"""`mxfp4 report`, its worker, and what it keeps to itself."""

import getpass
import os
import pickle
import socket
import sys
import time

import pytest
import torch

import mxfp4
from mxfp4._tools.bench import clocks, suites, survey
from mxfp4._tools.bench.entries import Contestant
from mxfp4._tools.bench.privacy import without_private_words
from mxfp4._tools.bench.worker import CallFailedError, Worker
from mxfp4._tools.cli import main, report

SUITES = {
    "Dense products": [(2, 32, 64), (5, 32, 64)],
    "Experts": [suites.MoeShape(3, "small", "uniform")],
}
CRASH = "import os; os.write(2, b'Memory access fault'); os.kill(os.getpid(), 9)"


def call_here(self, function, *arguments):
    """As a worker would, but where it sees the tests' patches."""
    function, arguments = pickle.loads(pickle.dumps((function, arguments)))
    try:
        return pickle.loads(pickle.dumps(function(*arguments)))
    except Exception as error:
        raise CallFailedError(f"{type(error).__name__}: {error}") from None


@pytest.fixture
def write(monkeypatch, tmp_path):
    """A function that runs the command on small shapes, and returns its status and its report."""
    monkeypatch.setattr(Worker, "call", call_here)
    monkeypatch.setattr(clocks, "_WALL_SECONDS", 0)
    monkeypatch.setattr(report, "_suites", lambda device: SUITES)
    monkeypatch.setitem(suites.MOE_LAYERS, "small", suites.MoeLayer(4, 2, 64, 32, is_gpt_oss=True))
    monkeypatch.chdir(tmp_path)

    def write(backend="cpu"):
        survey._contestants.cache_clear()
        survey._latest_workload.cache_clear()
        status = main(["report", "--backend", backend])
        return status, (tmp_path / "mxfp4-report.txt").read_text()

    return write


def row(text, label):
    return next(line for line in text.splitlines() if line.startswith(label)).removeprefix(label)


def test_every_mode_is_timed_beside_the_peers(write, capsys):
    status, text = write()
    assert status == 0
    assert text.startswith("mxfp4 report: all of mxfp4's steps passed\n")
    assert f"torch {torch.__version__}" in text
    assert "hopper: not for this device" in text
    for label in "2x32x64", "5x32x64", "3 on small, uniform":
        assert row(text, label).count("x)") == 5  # two more modes of ours, and three peers
    assert "failed" not in text.lower()
    assert "mxfp4-report.txt" in capsys.readouterr().out


def test_it_goes_on_after_a_wrong_result_and_an_error(write, monkeypatch, capsys):
    right = mxfp4.linear

    def linear(x, weight, *, activations, backend, **options):
        if backend != "reference" and activations == "fp8":
            raise RuntimeError(f"no kernel in {sys.prefix}/lib")
        is_wrong = backend != "reference" and (activations, len(x)) == ("mxfp4", 2)
        return right(x, weight, activations=activations, backend=backend, **options) + is_wrong

    monkeypatch.setattr(mxfp4, "linear", linear)
    status, text = write()
    assert status == 1
    assert "3 of mxfp4's steps failed" in text.splitlines()[0]
    assert "mxfp4 on 2x32x64: WrongResultError: its result differs" in text
    assert "mxfp4 W4A8 on 5x32x64: RuntimeError: no kernel in <path>\n" in text
    assert [row(text, label).count("failed") for label in ("2x32x64", "3 on small")] == [2, 0]
    assert "send it to us" in capsys.readouterr().err


def test_a_peer_that_fails_is_no_failure_of_ours(write, monkeypatch):
    broken = Contestant("rival", lambda workload: 1 / 0, "mxfp4")
    monkeypatch.setattr(survey.contestants, "peers", lambda device: [broken])
    status, text = write()
    assert status == 0
    assert "rival on 2x32x64: ZeroDivisionError" in text


def test_an_interrupted_report_keeps_what_it_had_and_says_where_it_was(write, monkeypatch):
    def moe(*arguments, **options):
        raise KeyboardInterrupt

    monkeypatch.setattr(mxfp4, "moe", moe)
    status, text = write()
    assert status == 130
    assert text.startswith("mxfp4 report: unfinished, at mxfp4 on 3 on small, uniform\n")
    assert "x)" in row(text, "5x32x64")


def test_a_place_that_cannot_be_written_is_refused_at_once(tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["report", "--out", str(tmp_path)])
    assert "is a folder" in capsys.readouterr().err


@pytest.mark.skipif(bool(torch.version.hip), reason="the emulator needs no real HIP runtime")
def test_an_emulated_mi355x_with_a_fault_in_one_mode(write, monkeypatch):
    pytest.importorskip("rocm")
    from tests.backends.gfx950 import machine
    from tests.backends.installing import installed

    class Faulty(machine.EmulatedGfx950):
        def faults(self, subject):
            if subject.has_picks or subject.mode != "mxfp4":
                return iter(())  # tests/backends/gfx950 runs those
            return super().faults(subject)

        def quantize_unchecked(self, x, *options):
            return super().quantize_unchecked(2 * x, *options)

    monkeypatch.setattr(report, "_suites", lambda device: {})
    with machine.emulated_hip(), installed(Faulty()):
        status, text = write("gfx950")
    assert status == 1
    assert "gfx950: an emulated MI355X" in text
    assert "gfx950, dense W4A4: FAILED: its quantiser" in text
    assert text.count("gfx950, ") == 10
    assert "gfx950, quantize: FAILED" in text
    assert text.count("FAILED") == 2


def test_the_worker_outlives_a_crash_an_error_and_a_hang():
    with Worker(most_seconds=60) as one:
        first = one.call(os.getpid)
        assert first == one.call(os.getpid) != os.getpid()
        with pytest.raises(CallFailedError, match=r"ended \(Killed\)\nMemory access fault"):
            one.call(exec, CRASH)
        second = one.call(os.getpid)
        with pytest.raises(CallFailedError, match="ValueError: invalid literal"):
            one.call(int, "x")
        third = one.call(os.getpid)
        one._most_seconds = 0
        with pytest.raises(CallFailedError, match="had not ended"):
            one.call(time.sleep, 600)
    for pid in first, second, third:
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)


@pytest.mark.parametrize(
    ("message", "sent"),
    [
        ("`/opt/x/clang -O3 a.hip` failed", "<path> -O3 a.hip` failed"),
        ("No such file: '/data/Our Secret Plan/w.bin'", "No such file: <path>"),
        ("in /home/Ada King/.cache/k.so: line 3", "in <path> line 3"),
        ("see ../models/secret or https://wiki.corp/x", "see <path> or <path>"),
        ("Ada@node7.corp.example: NODE7 is down", "<name>@<name>: <name> is down"),
        ("torchinductor_ada is no adapter", "torchinductor_<name> is no adapter"),
        ("it can't be 3.5e-2 in mode 'fp8'\nat 37x70x1376", None),
    ],
)
def test_paths_and_names_are_taken_out(monkeypatch, message, sent):
    monkeypatch.setenv("HOME", "/home/Ada King")
    monkeypatch.setattr(getpass, "getuser", lambda: "ada")
    monkeypatch.setattr(socket, "gethostname", lambda: "node7.corp.example")
    assert without_private_words(message) == (sent or message)
