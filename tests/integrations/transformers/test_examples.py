"""The documented examples, on the real model. They download it from the Hugging Face Hub."""

import re
import shlex
from pathlib import Path

import pytest

import mxfp4
from mxfp4._tools.cli import main
from mxfp4.nn import quantize_model

pytest.importorskip("transformers")

ROOT = Path(__file__).parents[3]


def examples(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text("utf-8"), re.S)


def count_quantized(model):
    return sum(isinstance(module, mxfp4.nn.Linear) for module in model.modules())


def calibrate_one_block(model, calibration, **options):
    """Rounds the others to nearest, which saves minutes."""
    blocks = model.model.layers
    model.model.layers = blocks[:1]
    assert quantize_model(model, calibration=calibration, **options).errors
    model.model.layers = blocks
    quantize_model(model, **options)


@pytest.mark.parametrize("is_whole", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_model_example_generates_text(is_whole, monkeypatch, capsys):
    names, example = {}, next(each for each in examples("README.md") if "quantize_model(" in each)
    if not is_whole:
        example = re.sub(r"length=\d+", "length=8", example)
        monkeypatch.setattr(mxfp4.nn, "quantize_model", calibrate_one_block)
    exec(example, names)
    assert count_quantized(names["model"]) == 210
    assert "Paris" in capsys.readouterr().out


def test_the_checkpoint_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for line in examples("docs/checkpoints.md", "sh")[0].splitlines():
        assert main(shlex.split(line)[1:]) == 0
    names = {"mxfp4": mxfp4}
    exec(examples("docs/checkpoints.md")[0], names)
    assert count_quantized(names["model"]) == 210
    assert names["weight"].shape == (1536, 576)

    from transformers import pipeline

    generate = pipeline("text-generation", names["model"], tokenizer="smol", do_sample=False)
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    assert "Paris" in generate(chat, max_new_tokens=10)[0]["generated_text"][-1]["content"]
