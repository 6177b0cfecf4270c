"""Compares transformers models. Without transformers, importing this skips a test module."""

import pytest
import torch

import mxfp4
from tests.models.checkpoints import CHECKPOINTS

transformers = pytest.importorskip("transformers")
Auto = transformers.AutoModelForCausalLM


@torch.no_grad()
def logits(model):
    return model(torch.arange(16, device=model.device)[None]).logits


def original(folder=CHECKPOINTS / "bf16"):
    # As mxfp4.from_pretrained does: kernels from the Hub could round differently.
    return Auto.from_pretrained(folder, use_kernels=False)


def quantized(folder=CHECKPOINTS / "bf16", device="cpu", **options):
    model = original(folder).to(device)
    mxfp4.nn.quantize_model(model, **options)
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
