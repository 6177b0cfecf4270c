"""The parts of benchmarks/serving.py that need no GPU. Nothing is timed here."""

import copy
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import vllm

from tests.vllm.compare import assert_same_layers
from tests.vllm.ranks import engine_config, load

SCRIPT = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "serving.py"))
SMALL = {"num_hidden_layers": 1, "hidden_size": 256, "intermediate_size": 64, "vocab_size": 64}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 4}


@pytest.fixture(params=list(SCRIPT["SHAPES"]))
def model(request, tmp_path):
    SCRIPT["write_random_model"](SCRIPT["SHAPES"][request.param] | SMALL | HEADS, tmp_path)
    return tmp_path


def test_the_random_models_load(model):
    assert_same_layers(load(model), model)


def test_vllm_takes_each_contestants_options(model):
    for name, options in SCRIPT["contestants"](True, ["W4A8"]).items():
        config = engine_config(model, **{"quantization": None} | SCRIPT["ENGINE"] | options)
        assert type(config.quant_config).__module__.startswith("mxfp4") == name.startswith("mxfp4")


class SteadyEngine:
    """Takes a tick of its own clock for each token of a prompt, and ten for each step."""

    def __init__(self, model, **options):
        config = SimpleNamespace(get_vocab_size=lambda: 64)
        self.llm_engine = SimpleNamespace(model_config=config)

    def generate(self, prompts, sampling, use_tqdm):
        ids = prompts[0]["prompt_token_ids"]
        type(self).clock += len(prompts) * len(ids) + 10 * (sampling.max_tokens - 1)
        found = [None, *({token: SimpleNamespace(logprob=-1.0)} for token in ids[1:])]
        return [SimpleNamespace(prompt_token_ids=ids, prompt_logprobs=found)]


def test_rates_leave_out_the_prompt_and_wrong_numbers_fail(monkeypatch, capsys):
    monkeypatch.setattr(SteadyEngine, "clock", 0, raising=False)
    monkeypatch.setitem(vars(vllm), "LLM", SteadyEngine)
    clock = SimpleNamespace(perf_counter=lambda: SteadyEngine.clock / 1000)
    monkeypatch.setitem(SCRIPT["measure"].__globals__, "time", clock)
    stock = SCRIPT["measure"]("model", {}, True) | {"start_seconds": [1]}
    assert list(stock["tokens_per_second"].values()) == pytest.approx([100, 3200, 1000])

    ours = copy.deepcopy(stock)
    ours["tokens_per_second"]["decode, batch 1"] *= 2
    ours["logprobs"][3] += 0.06
    SCRIPT["report"]({"stock": stock, "mxfp4, W4A8": ours})
    assert "200 (2.00x)" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="too far from stock vLLM's: mxfp4, W4A16"):
        SCRIPT["report"]({"stock": stock, "mxfp4, W4A16": ours})
