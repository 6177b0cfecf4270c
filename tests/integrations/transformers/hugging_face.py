"""Compares transformers models. Without transformers, importing this skips a test module."""

import pytest
import torch

import mxfp4
from tests.checkpoints.samples import CHECKPOINTS

transformers = pytest.importorskip("transformers")
Auto = transformers.AutoModelForCausalLM


@torch.no_grad()
def logits(model):
    return model(torch.arange(16, device=model.device)[None]).logits


def original(folder=CHECKPOINTS / "bf16"):
    # As mxfp4.from_pretrained does: kernels from the Hub could round differently.
    return Auto.from_pretrained(folder, use_kernels=False)


def quantized(folder=CHECKPOINTS / "bf16", device="cpu", activations="mxfp4", **options):
    """W4A4 unless told otherwise, as the stored checkpoints are."""
    model = original(folder).to(device)
    mxfp4.nn.quantize_model(model, activations=activations, **options)
    return model


def settings(model):
    layers = ((n, m) for n, m in model.named_modules() if isinstance(m, mxfp4.nn.Linear))
    return {name: (m.activations, m.rule, m.weight.rotation) for name, m in layers}


def assert_same_model(actual, expected):
    assert settings(actual) == settings(expected) != {}
    assert torch.equal(logits(actual), logits(expected))


def assert_near(actual, expected):
    """Another order of summation may flip a rounding. W4A16 for W4A4 would be 0.05 away."""
    torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=0.02)


TINY = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1}
TINY |= {"num_attention_heads": 2, "num_key_value_heads": 2, "pad_token_id": 0, "eos_token_id": 1}
_MIXTURE = {"num_experts_per_tok": 2, "num_local_experts": 3, "head_dim": 32}
MIXTURES = {
    "qwen3_moe": {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 96},
    "mixtral": _MIXTURE,  # its experts' layers are w1, w2 and w3
    "granitemoe": _MIXTURE,  # stored fused, under other names
    "gpt_oss": _MIXTURE | {"intermediate_size": 64},  # transposed, interleaved, biased and square
}
# Kinds that only some tests ask for.
_OTHERS = {
    "qwen2_moe": MIXTURES["qwen3_moe"] | {"shared_expert_intermediate_size": 96},
    "mamba2": {"num_heads": 4, "head_dim": 32, "state_size": 16, "n_groups": 1, "chunk_size": 8},
}


@torch.no_grad()
def exact_model(kind, **sizes):
    """A float32 model whose weights MXFP4 holds exactly, so it is the right answer for W4A16."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        kind, **TINY | (MIXTURES | _OTHERS).get(kind, {}) | sizes
    )
    model = Auto.from_config(config, dtype=torch.float32).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.normal_(std=0.3)
        elif parameter.ndim > 1 and parameter.shape[-1] % 32 == 0:
            is_transposed = ".c_" in name or (kind == "gpt_oss" and parameter.ndim == 3)
            rows = parameter.mT if is_transposed else parameter
            rows.copy_(mxfp4.quantize(torch.randn(rows.shape) / 8).dequantize())
    return model


def assert_answers_as(model, floats):
    expected = logits(floats)
    # On a GPU, each product may itself be 1e-4 off.
    tolerance = (1e-4 if model.device.type == "cpu" else 1e-3) * expected.abs().max().item()
    torch.testing.assert_close(logits(model).cpu(), expected, rtol=0, atol=tolerance)


def notes(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "mxfp4"]
