"""PEFT's adapters on quantised models."""

import copy

import pytest
import torch

import mxfp4
from tests.models.hugging_face import Auto, assert_answers_as, exact_model, logits

peft = pytest.importorskip("peft")
TOKENS = torch.arange(2, 18)[None]


def with_adapters(model, targets="all-linear", **options):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=32, target_modules=targets, init_lora_weights=False, **options)
    return peft.get_peft_model(model, config)


def gradients(model):
    tokens = TOKENS.to(model.device)
    model(tokens, labels=tokens).loss.backward()
    return {name: p.grad.cpu() for name, p in model.named_parameters() if p.requires_grad}


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize(
    ("kind", "targets"), [("llama", "all-linear"), ("gpt2", ["c_fc"]), ("gpt_oss", ["v_proj"])]
)
def test_gradients_are_the_float_models_and_adapters_come_back(tmp_path, device, kind, targets):
    floats = exact_model(kind)
    mxfp4.nn.quantize_model(model := copy.deepcopy(floats), activations="unquantized")
    model.save_pretrained(tmp_path / "base")
    model, floats = with_adapters(model, targets).to(device), with_adapters(floats, targets)
    expected = gradients(floats)
    assert all(each.any() for each in expected.values())
    torch.testing.assert_close(gradients(model), expected, rtol=1e-3, atol=1e-5)
    model.save_pretrained(tmp_path / "adapter")
    base = mxfp4.from_pretrained(tmp_path / "base", device=device)
    assert_answers_as(peft.PeftModel.from_pretrained(base, tmp_path / "adapter"), floats)


@pytest.mark.parametrize("options", [{}, {"skip": ()}])
def test_existing_adapters_stay_float_and_trainable(tmp_path, options):
    floats = with_adapters(exact_model("llama"), ["q_proj"], modules_to_save=["down_proj"])
    model = copy.deepcopy(floats)
    report = mxfp4.nn.quantize_model(model, activations="unquantized", **options)
    assert any(name.endswith("q_proj.base_layer") for name in report.quantized)
    assert sum("adapter" in reason for reason in report.skipped.values()) == 3
    torch.testing.assert_close(gradients(model), gradients(floats), rtol=1e-3, atol=1e-5)


def test_an_adapter_cannot_be_merged_into_a_packed_weight():
    mxfp4.nn.quantize_model(base := exact_model("llama"), activations="unquantized")
    before = logits(model := with_adapters(base))
    with pytest.raises(AttributeError, match="An MXFP4 weight is not a tensor"):
        model.merge_adapter()
    assert torch.equal(logits(model), before)


def test_transformers_trainer_accepts_a_model_that_was_quantised_while_loading(tmp_path):
    from transformers.trainer_utils import validate_quantization_for_training

    exact_model("llama").save_pretrained(tmp_path)
    config = mxfp4.nn.TransformersConfig(activations="unquantized")
    model = Auto.from_pretrained(tmp_path, quantization_config=config)
    with pytest.raises(ValueError, match="adapters"):
        validate_quantization_for_training(model)
    validate_quantization_for_training(with_adapters(model))
