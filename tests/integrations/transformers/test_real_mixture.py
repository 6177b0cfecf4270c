"""A real mixture of experts, which is downloaded from the Hugging Face Hub. `-s` shows figures."""

import runpy
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import torch

import mxfp4
from mxfp4._tools.cli import main
from tests.integrations.transformers.hugging_face import original, transformers

NAME = "ibm-granite/granite-3.1-1b-a400m-instruct"
BENCHMARK = Path(__file__).parents[3] / "benchmarks" / "perplexity.py"


def perplexity(model, windows):
    return (
        torch.stack([model(ids, labels=ids).loss for ids in windows.split(1)]).mean().exp().item()
    )


@pytest.mark.slow
@torch.no_grad()
def test_granite_shrinks_chats_and_scores_as_fake_quantisation(tmp_path):
    assert main(["convert", NAME, str(tmp_path / "out"), "--activations", "unquantized"]) == 0
    floats, model = original(NAME), mxfp4.from_pretrained(tmp_path / "out")
    size = sum(file.stat().st_size for file in (tmp_path / "out").glob("*.safetensors"))
    assert size <= 0.32 * sum(parameter.nbytes for parameter in floats.parameters())

    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    answer = tokenizer.decode(model.generate(**prompt, max_new_tokens=12)[0, -12:])
    assert "Paris" in answer

    fake_quantize = runpy.run_path(str(BENCHMARK))["fake_quantize"]
    text = " ".join(topics["compound"].split())
    windows = torch.tensor(tokenizer(text).input_ids[: 4 * 512]).view(4, 512)
    floats, model = floats.float(), model.float()  # many CPUs are very slow in bf16
    before = perplexity(floats, windows)
    for name, parameter in floats.named_parameters():
        if "_proj" in name:
            for matrix in parameter.view(-1, *parameter.shape[-2:]):
                matrix.copy_(fake_quantize(matrix))
    fake, real = perplexity(floats, windows), perplexity(model, windows)
    print(
        f"{answer!r}\nPerplexity: float {before:.3f}, fake quantisation {fake:.3f}, ours {real:.3f}"
    )
    assert real == pytest.approx(fake, rel=0.01)
