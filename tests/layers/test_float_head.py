"""The head that quantising leaves in float, and stops requiring a gradient."""

import copy
import pickle

import pytest
import torch

import mxfp4
from tests.checkpoints.samples import CHECKPOINTS, PRODUCERS
from tests.integrations.transformers.hugging_face import logits, original, quantized

MODELS = {
    "quantised": quantized,
    "loaded": lambda: mxfp4.from_pretrained(CHECKPOINTS / next(iter(PRODUCERS)), device="cpu"),
    "copied": lambda: copy.deepcopy(quantized()),
    "pickled": lambda: pickle.loads(pickle.dumps(quantized())),
}


@pytest.mark.parametrize("sequences", [1, 3])
@pytest.mark.parametrize("kind", MODELS)
@torch.no_grad()
def test_the_last_position_takes_the_same_product_as_before(kind, sequences):
    head = MODELS[kind]().lm_head
    last = torch.randn(sequences, 5, head.in_features, dtype=head.weight.dtype)[:, -1:]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        result = head(last)
    assert {"aten::mm", "aten::bmm"} & {event.name for event in profile.events()} == {"aten::mm"}
    assert not head.weight.requires_grad
    assert torch.equal(result[:, 0], last[:, 0].contiguous() @ head.weight.T)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("layout", [torch.jagged, torch.strided])
def test_the_head_still_takes_nested_input(layout):
    head = quantized().lm_head
    rows = torch.randn(5, head.in_features, dtype=head.weight.dtype)
    result = head(torch.nested.nested_tensor([rows[:2], rows[2:]], layout=layout))
    assert torch.equal(torch.cat(result.unbind()), head(rows))


def test_the_head_can_still_be_quantised_later():
    model, at_once = quantized(), original()
    mxfp4.nn.quantize_model(model, activations="mxfp4")
    assert len(model.lm_head._forward_pre_hooks) == 1
    assert mxfp4.nn.quantize_model(model, activations="mxfp4", skip=()).quantized == ["lm_head"]
    mxfp4.nn.quantize_model(at_once, activations="mxfp4", skip=())
    assert torch.equal(logits(model), logits(at_once))


def test_a_hook_of_the_users_still_keeps_the_head_in_float():
    model = quantized()
    model.lm_head.register_forward_pre_hook(lambda module, inputs: None)
    assert (
        "hooks" in mxfp4.nn.quantize_model(model, activations="mxfp4", skip=()).skipped["lm_head"]
    )
