"""`mxfp4 eval`."""

import json
import math

import pytest
import torch

import mxfp4
from mxfp4._tools.cli import main
from tests.checkpoints.samples import DOWN, copy_of, edited_json, edited_tensors
from tests.integrations.transformers.hugging_face import Auto, exact_model, quantized, transformers

WORDS = [f"w{number}" for number in range(64)]


def tokenizer_of(words=WORDS, marks_start=False):
    from tokenizers import Tokenizer, models, pre_tokenizers, processors

    inner = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "w0"))
    inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    if marks_start:
        inner.post_processor = processors.TemplateProcessing("w63 $A", None, [("w63", 63)])
    template = "{% for m in messages %}{{ m.role }} {{ m.content }} {% endfor %}"
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, bos_token="w63", eos_token="w62", chat_template=template
    )


def save_tokenizer(folder, **options):
    tokenizer = tokenizer_of(**options)
    tokenizer.save_pretrained(folder)
    return tokenizer


@pytest.fixture
def case(tmp_path):
    """A float model, its W4A4 checkpoint without a tokeniser, a text, and the text's windows."""
    original, checkpoint, text = tmp_path / "float", tmp_path / "mxfp4", tmp_path / "text.txt"
    exact_model("llama").save_pretrained(original)
    save_tokenizer(original)
    quantized(original, activations="mxfp4").save_pretrained(checkpoint)
    tokens = torch.randint(2, 60, (250,))
    text.write_text(" ".join(WORDS[i] for i in tokens))
    return original, checkpoint, text, tokens[:200].view(2, 100)


def evaluate(model, text, *flags):
    return main(["eval", *map(str, (model, "--text", text, "--length", 100, *flags))])


@torch.no_grad()
def test_the_scores_are_those_of_their_definitions(case, capsys):
    original, checkpoint, text, windows = case
    assert evaluate(checkpoint, text, "--against", original, "--json", "--device", "cpu") == 0
    models = mxfp4.from_pretrained(checkpoint), Auto.from_pretrained(original)
    ours, theirs = (model(windows, labels=windows) for model in models)
    q, p = (torch.distributions.Categorical(logits=o.logits[:, :-1]) for o in (ours, theirs))
    expected = {
        "tokens": 198,
        "perplexity": math.exp(ours.loss),
        "kl": torch.distributions.kl_divergence(p, q).mean().item(),
        "top1": (p.mode == q.mode).float().mean().item(),
        "reference_perplexity": math.exp(theirs.loss),
    }
    assert json.loads(capsys.readouterr().out) == pytest.approx(expected, rel=1e-3)
    assert expected["kl"] > 0.005


def test_another_mode_and_a_float_model_alone(case, capsys):
    original, checkpoint, text, _ = case
    assert evaluate(checkpoint, text, "--against", original, "--activations", "unquantized") == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[-1] == "Top-1 agreement  100.0%"  # MXFP4 holds these weights exactly
    assert evaluate(original, text, "--json") == 0
    scores = json.loads(capsys.readouterr().out)
    assert (f"Perplexity       {scores['perplexity']:.3f}", scores["kl"]) == (lines[1], None)


def test_what_cannot_be_scored_is_refused(case, tmp_path, capsys):
    original, checkpoint, text, _ = case
    other = copy_of("bf16", tmp_path)

    def refusal(*arguments):
        assert evaluate(arguments[0], text, *arguments[1:]) == 1
        return capsys.readouterr().err

    assert "it has no tokeniser" in refusal(checkpoint)
    assert "one predicts 64 different tokens, and the other 128" in refusal(
        original, "--against", other
    )
    with edited_tensors(other) as tensors:
        tensors[f"{DOWN}.weight"] = tensors[f"{DOWN}.weight"].to(torch.int64)
    assert "is not stored as plain floats" in refusal(original, "--against", other)
    save_tokenizer(other, words=WORDS[::-1])
    assert "vocabulary is not that of" in refusal(original, "--against", other)
    model = exact_model("llama")
    model.lm_head.weight.data[0] = torch.nan
    model.save_pretrained(original)
    assert "logits hold NaN" in refusal(original)
    for flags in ["--activations", "fp8"], ["--windows", 0], ["--length", 10**6], ["--device", "x"]:
        with pytest.raises(SystemExit, match="2"):
            evaluate(original, text, *flags)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_models_files_as_windows_saves_them(case, capsys, encoding):
    original, _, text, _ = case
    text.write_text(json.dumps([{"role": "w5", "content": text.read_text()}]))
    assert evaluate(original, text) == 0
    expected = capsys.readouterr().out
    for file in *original.glob("*.json"), original / "chat_template.jinja":
        file.write_text(file.read_text(), encoding, newline="\r\n")
    assert evaluate(original, text) == 0
    assert capsys.readouterr().out == expected


def test_a_fault_of_the_tokeniser_is_named_as_such(case, capsys):
    original, _, text, _ = case
    with edited_json(original / "tokenizer_config.json") as config:
        config["model_max_length"] = "2048"
    assert evaluate(original, text) == 1
    assert f"{original}: its tokeniser cannot be loaded" in capsys.readouterr().err
