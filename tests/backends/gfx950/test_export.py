"""`mxfp4 export --target gfx950`: the file stands alone, keeps the site's rules, and is right."""

import runpy
import sys
from dataclasses import replace

import pytest
import torch

import mxfp4
from mxfp4._backends.gfx950 import planner
from mxfp4._tools.cli import main
from mxfp4._tools.export import TARGETS, submission
from mxfp4._tools.export.target import ExportError
from mxfp4.leaderboard import generate_input
from tests.backends.gfx950.emulator import Kernel
from tests.support import RANKED_SHAPES, TEST_SHAPES, answer, assert_right

SMALL_SHAPES = {(4, 48, 320): ["gemm_fused"], (8, 32, 16384): ["gemm_fused", "sum_splits"]}


def export(path, *shapes):
    sizes = ["--shapes", *("x".join(map(str, shape)) for shape in shapes)] if shapes else []
    return main(["export", "--target", "gfx950", "--out", str(path), *sizes])


@pytest.fixture
def exported(tmp_path, hip):
    """A function that exports a file, and loads it where mxfp4 cannot be imported."""

    def load(*shapes):
        assert export(tmp_path / "submission.py", *shapes) == 0
        with pytest.MonkeyPatch.context() as patch:
            for name in [name for name in sys.modules if name.partition(".")[0] == "mxfp4"]:
                patch.setitem(sys.modules, name, None)
            names = runpy.run_path(str(tmp_path / "submission.py"))["custom_kernel"].__globals__
        names["gpu_of"] = lambda tensor: 0
        return names

    return load


def check(custom_kernel, shape, seed):
    data = generate_input(*shape, seed, device="cpu")
    expected = answer(data[0], mxfp4.quantize(data[1], backend="reference"))
    assert_right(custom_kernel((data[0], None, None, *data[3:])), expected)


def test_the_default_file_keeps_the_rules_and_its_kernels_compile(exported, tmp_path):
    names = exported()
    text = (tmp_path / "submission.py").read_text("utf-8")
    assert len(text.encode()) < 1_000_000
    assert "stream" not in text.lower()
    assert "never run or timed" in text
    assert set(names["PLANS"]) == {*TEST_SHAPES, *RANKED_SHAPES}
    for launches, _ in names["PLANS"].values():
        for name, options, _grid, threads, *_ in launches:
            kernel = Kernel(names["compile_hip"](names["SOURCES"], f"{name}.hip", options), name)
            assert kernel.metadata[".max_flat_workgroup_size"] == threads


@pytest.mark.parametrize("shape", SMALL_SHAPES, ids=str)
def test_it_is_right_on_the_default_queue_and_keeps_nothing(exported, hip, shape):
    custom_kernel = exported(shape)["custom_kernel"]
    for seed in 1, 2:
        check(custom_kernel, shape, seed)
    launched = [(launch.kernel.name, launch.stream) for launch in hip.launches]
    assert launched == [(name, 0) for name in SMALL_SHAPES[shape]] * 2


def test_a_tiled_plan(exported, hip, monkeypatch):
    monkeypatch.setattr(planner, "ranked", lambda *_: planner.TILINGS[:1])
    check(exported((40, 48, 320))["custom_kernel"], (40, 48, 320), seed=1)
    assert [launch.kernel.name for launch in hip.launches] == ["quantize", "gemm_tiled"]


@pytest.mark.slow
@pytest.mark.parametrize("shape", TEST_SHAPES, ids=str)
def test_the_leaderboards_test_shapes(exported, shape):
    check(exported()["custom_kernel"], shape, seed=1)


def test_the_file_refuses_bad_input(exported, hip):
    custom_kernel = exported((4, 32, 128))["custom_kernel"]
    a, b, b_q, codes, scales = generate_input(4, 32, 128, seed=0, device="cpu")
    for data, error, message in (
        ((a[:3], b, b_q, codes, scales), ValueError, "lacks 3x32x128"),
        ((a.float(), b, b_q, codes, scales), TypeError, "must be bfloat16"),
        ((a, b, b_q, codes, scales[:16]), ValueError, "do not agree"),
        ((a[None], b, b_q, codes, scales), ValueError, "must be matrices"),
        ((a.to(torch.device("meta")), b, b_q, codes, scales), ValueError, "on one GPU"),
    ):
        with pytest.raises(error, match=message):
            custom_kernel(data)
    assert not hip.launches


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("a.py", (4, 20, 64), "N = 20"),
        ("a.py", (4, 16, 1 << 23), "too large"),
        ("missing/a.py", (4, 16, 64), "--out"),
    ],
)
def test_the_command_refuses_bad_input(tmp_path, capsys, name, shape, message):
    with pytest.raises(SystemExit, match="2"):
        export(tmp_path / name, shape)
    assert message in capsys.readouterr().err
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("text", "message"), [("// upStream", "'stream'"), ("x" * 10**6, "1 MB")], ids=["word", "size"]
)
def test_no_file_that_the_site_would_refuse_is_written(monkeypatch, text, message):
    monkeypatch.setitem(TARGETS, "gfx950", replace(TARGETS["gfx950"], sources=lambda: {"a": text}))
    with pytest.raises(ExportError, match=message):
        submission("gfx950", [(4, 16, 64)])
