"""`mxfp4 eval`, and the reading of text files."""

import json
import math

import pytest
import torch

import mxfp4
from mxfp4._tools.cli import main
from tests.models.checkpoints import DOWN, copy_of, edited_tensors
from tests.models.hugging_face import Auto, exact_model, quantized, transformers

WORDS = [f"w{number}" for number in range(64)]
CHAT = [{"role": "w5", "content": "w6 w7"}]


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
def read(tmp_path):
    from mxfp4._integrations.transformers.texts import Text

    def windows(content, name="text.txt", count=9, length=99, tokenizer=None, **options):
        file = tmp_path / name
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
        return Text(file).windows(tokenizer or tokenizer_of(), count, length, **options).tolist()

    return windows


@pytest.mark.parametrize("name", ["text.jsonl", "text.txt"])
@pytest.mark.parametrize(("start", "end"), [("", "\n"), ("\ufeff", "\r\n"), ("\n", "\n\n")])
def test_json_lines_of_texts_and_chats(read, name, start, end):
    records = {"text": "w2\u2028w3", "id": 1}, "w4", {"messages": CHAT}, {"text": ""}, CHAT
    lines = "".join(json.dumps(record, ensure_ascii=False) + end for record in records)
    assert read(start + lines, name) == [[2, 3, 62, 4, 62, 5, 6, 7, 5, 6, 7]]


def test_windows_are_the_first_or_spread_and_start_as_the_model_expects(read):
    text = " ".join(WORDS[2:15])
    assert read(text, count=2, length=3) == [[2, 3, 4], [5, 6, 7]]
    assert read(text, count=2, length=3, spread=True) == [[2, 3, 4], [8, 9, 10]]
    marking = tokenizer_of(marks_start=True)
    assert read(text, count=2, length=3, tokenizer=marking) == [[63, 2, 3], [63, 4, 5]]


def test_a_long_file_is_sampled_from_end_to_end(read):
    text = "w2  " * 5000 + "w3  " * 5000
    assert read(text, count=4, length=2) == [[2, 2]] * 4
    rows = read(text, count=4, length=2, spread=True)
    assert (rows[0], rows[-1]) == ([2, 2], [3, 3])


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        (" \n", "a.txt", "holds no text"),
        ("w2", "a.txt", "fewer than two tokens"),
        ("caf\xe9".encode("latin-1"), "a.txt", "not UTF-8"),
        ("w2 w3".encode("utf-16-le"), "a.txt", "NUL characters"),
        ('{"text": "w2"}\n{"text": ', "a.txt", "line 2 is not JSON"),
        ('[\n{"text": "w2"}\n]', "a.json", "line 1 is not JSON"),
        ('{"text": "w2"}\n\n{"prompt": "w3"}', "a.jsonl", "line 3 must be a string"),
        ('{"messages": [{"role": "w5"}]}', "a.jsonl", "line 1 must be a string"),
        ('{"text": "w2 \\ud800"}', "a.jsonl", "not valid Unicode"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(read, content, name, message):
    with pytest.raises(ValueError, match=f"{name}: .*{message}"):
        read(content, name)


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
