import json
import os
import statistics
import subprocess
import sys

import pytest

import mxfp4
from mxfp4._backends.hopper import Hopper
from mxfp4._tools.bench import clocks, contestants
from mxfp4._tools.cli import main
from mxfp4._tools.cli.arguments import parse_shapes


@pytest.fixture(autouse=True)
def _quick_clocks(monkeypatch):
    monkeypatch.setattr(clocks, "_WALL_SECONDS", 0)
    monkeypatch.setattr(clocks, "_MOST_COPIES", 2)


@pytest.mark.parametrize(
    "words",
    [
        ["16x2112x7168", "1x8x32"],
        ["16,2112,7168", "1,8,32"],
        ["16X2112X7168,1x8x32"],
        ["(16,", "2112,", "7168);", "(1, 8, 32)"],
        ["16\N{MULTIPLICATION SIGN}2112\N{MULTIPLICATION SIGN}7168 1x8x32 1x8x32"],
    ],
)
def test_spellings_of_shapes(words):
    assert parse_shapes(words) == [(16, 2112, 7168), (1, 8, 32)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("bench --shapes 16x32", "write each as MxNxK"),
        ("bench --shapes 1x2x32x4", "write each as MxNxK"),
        ("bench --shapes 1.5x2x32", "write each as MxNxK"),
        ("bench --shapes 1x2x33", "multiple of 32"),
        ("bench --shapes 0x2x32", "sizes run from 1"),
        ("bench --json missing/out.json", "does not exist"),
        ("bench --json .", "is a folder"),
        ("bench --plot chart.doc", "must end in .png"),
        ("compile --target sm_10 --out kernels", "invalid choice"),
    ],
)
def test_bad_arguments(arguments, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match="2"):
        main(arguments.split())
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("flag", ["--json", "--plot"])
def test_bench_refuses_a_loop_of_links_before_it_starts(flag, capsys, tmp_path):
    (loop := tmp_path / "loop.png").symlink_to("loop.png")
    with pytest.raises(SystemExit, match="2"):
        main(["bench", "--shapes", "4x32x64", flag, str(loop)])
    assert "symbolic links" in capsys.readouterr().err


def test_bench_prints_only_json_when_asked(capsys):
    assert main(["bench", "--shapes", "4x32x64", "3,17,96", "--json"]) == 0
    output = capsys.readouterr()
    assert "4x32x64" in output.err
    document = json.loads(output.out)
    assert [entry["shape"] for entry in document["shapes"]] == [[4, 32, 64], [3, 17, 96]]
    for clock, means in document["geometric_mean"].items():
        times = [entry["clocks"][clock]["torch bf16"]["us"] for entry in document["shapes"]]
        baseline = means["torch bf16"]
        assert baseline["us"] == pytest.approx(statistics.geometric_mean(times))
        assert baseline["ratio"] == pytest.approx(baseline["us"] / means["mxfp4"]["us"])


def test_bench_writes_files(capsys, tmp_path):
    chart, figures = tmp_path / "a chart.png", tmp_path / "figures.json"
    assert main(["bench", "--shapes", "4x32x64", "--plot", str(chart), "--json", str(figures)]) == 0
    output = capsys.readouterr().out
    assert all(word in output for word in ("geomean", "torch bf16", "read floor"))
    assert chart.read_bytes().startswith(b"\x89PNG")
    assert json.loads(figures.read_text())["version"] == 1


def _with_wrong(name, monkeypatch):
    def wrong(inputs):
        return contestants.Entry([lambda x: mxfp4.linear(x, inputs.weight) + 1])

    entrant = contestants.Contestant(name, wrong, activations="mxfp4")
    monkeypatch.setattr(contestants, "peers", lambda device: [entrant])


def test_bench_refuses_to_time_our_wrong_result(monkeypatch, capsys):
    _with_wrong("mxfp4", monkeypatch)
    assert main(["bench", "--shapes", "4x32x64"]) == 1
    output = capsys.readouterr()
    assert "differs from the reference" in output.err
    assert not output.out


def test_bench_leaves_out_a_wrong_peer(monkeypatch, capsys):
    _with_wrong("rival", monkeypatch)
    assert main(["bench", "--shapes", "4x32x64", "--json"]) == 0
    document = json.loads(capsys.readouterr().out)
    assert all("rival" not in means for means in document["geometric_mean"].values())
    assert "rival on 4x32x64" in document["notes"][0]


@pytest.mark.parametrize("command", ["info", "bench --shapes 3x16x32"])
def test_a_mistyped_cpu_kernel_gets_one_line(command):
    environment = os.environ | {"MXFP4_CPU_KERNEL": "avx\x1b2", "CUDA_VISIBLE_DEVICES": ""}
    arguments = [sys.executable, "-m", "mxfp4", *command.split()]
    done = subprocess.run(arguments, capture_output=True, text=True, env=environment)
    assert done.returncode == 1
    assert "Traceback" not in done.stderr
    assert r"error: $MXFP4_CPU_KERNEL is 'avx\x1b2'" in done.stderr.splitlines()[-1]


def test_a_shape_that_no_memory_holds_gets_a_message(capsys):
    assert main(["bench", "--shapes", "400000000x400000000x400000000"]) == 1
    assert "memory" in capsys.readouterr().err.partition("mxfp4 bench: error: ")[2]


def test_info(capsys):
    assert main(["info"]) == 0
    on_cpu = capsys.readouterr().out.partition("\ncpu: ")[2]
    assert "hopper     does not work: it needs an NVIDIA GPU" in on_cpu
    assert "cpu        works, and is the default" in on_cpu


def test_compile_needs_no_gpu(tmp_path, monkeypatch):
    # An untried compiler would add the kernels of the first-use check.
    monkeypatch.setattr(Hopper, "is_proven", lambda self, chip: True)
    out = tmp_path / "new" / "kernels"
    assert main(["compile", "--target", "sm_90", "--out", str(out)]) == 0
    families = {path.name.partition("-")[0] for path in out.iterdir()}
    assert families == {
        "gemm_split_k",
        "gemm_persistent",
        "stage_tiles",
        "stage_rows",
        "quantize",
        "shuffle",
    }
    assert all(path.read_bytes().startswith(b"\x7fELF") for path in out.iterdir())
