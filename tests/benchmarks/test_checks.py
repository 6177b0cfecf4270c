"""The scripts in benchmarks/ still run, and their own checks can fail. Nothing is timed here."""

import json
import runpy
from pathlib import Path

import pytest
import torch

import mxfp4
from tests.support import fp8_values, spread

ROOT = Path(__file__).parents[2]


def script(name):
    return runpy.run_path(str(ROOT / "benchmarks" / f"{name}.py"))


@pytest.fixture
def wrong_layers(monkeypatch):
    forward = mxfp4.nn.Linear.forward
    monkeypatch.setattr(mxfp4.nn.Linear, "forward", lambda layer, x: -forward(layer, x))


@pytest.fixture(scope="module")
def perplexity():
    pytest.importorskip("transformers")
    return script("perplexity")


def test_decode_reports_every_mode(device, tmp_path):
    file = tmp_path / "decode.json"
    script("decode")["main"](["--shape", "tiny", "--device", device, "--json", str(file)])
    assert list(json.loads(file.read_text())["modes"]) == ["bf16", "W4A16", "W4A4", "W4A4, rotated"]


@pytest.mark.usefixtures("wrong_layers")
def test_decode_does_not_time_wrong_layers():
    with pytest.raises(SystemExit, match="qkv is wrong"):
        script("decode")["main"](["--shape", "tiny", "--device", "cpu"])


def test_fake_quantisation_gives_the_same_values(perplexity):
    x = spread(torch.randn(64, 256), 20).bfloat16()
    assert torch.equal(perplexity["fake_quantize"](x), mxfp4.quantize(x).dequantize())
    assert torch.equal(perplexity["fake_fp8"](x).double(), fp8_values(x))


@pytest.mark.usefixtures("wrong_layers")
def test_perplexity_fails_if_the_layers_are_wrong(perplexity, capsys):
    with pytest.raises(
        SystemExit, match=r"more than 3% from fake quantisation: W4A16; W4A8; W4A4; "
    ):
        perplexity["main"]([str(ROOT / "LICENSE"), "--windows", "1", "--length", "16"])
    assert capsys.readouterr().out.count("%") == 4


def test_calibration_is_timed_only_if_it_gains(monkeypatch, capsys):
    pytest.importorskip("transformers")
    main, arguments = script("calibration")["main"], ["--shape", "tiny", "--windows", "2"]
    main(arguments)
    assert "1,024 tokens: " in capsys.readouterr().out
    monkeypatch.setattr("mxfp4._calibration.fitting.correction", lambda *_: 0.1)
    with pytest.raises(SystemExit, match="did not beat"):
        main(arguments)
