"""transformers' own loader, before and after `mxfp4.patch_transformers`."""

import pytest
import torch

import mxfp4
from tests.checkpoints.samples import CHECKPOINTS, PRODUCERS, copy_of, edited_quantization, shard
from tests.integrations.transformers.hugging_face import (
    Auto,
    assert_answers_as,
    assert_same_model,
    exact_model,
    logits,
    original,
    quantized,
    settings,
    transformers,
)


@pytest.fixture
def methods():
    """transformers' table, which is put back afterwards."""
    table = transformers.quantizers.auto.AUTO_QUANTIZATION_CONFIG_MAPPING
    before = dict(table)
    yield table
    table.update(before)


@pytest.fixture
def patched(methods):
    mxfp4.patch_transformers()


def test_nothing_changes_until_it_is_called(methods):
    folder = CHECKPOINTS / "compressed-tensors"
    mxfp4.from_pretrained(folder)
    assert not settings(original(folder))
    mxfp4.patch_transformers()
    once = dict(methods)
    mxfp4.patch_transformers()
    assert all(methods[name] is once[name] for name in once)
    assert settings(original(folder))


@pytest.mark.usefixtures("patched")
@pytest.mark.parametrize("producer", PRODUCERS)
def test_a_checkpoint_stays_packed_and_saves_again(tmp_path, device, producer):
    shard(folder := copy_of(producer, tmp_path))
    model = Auto.from_pretrained(folder, device_map=device, use_kernels=False)
    assert_same_model(model, quantized(device=device))
    model.save_pretrained(tmp_path / "saved")
    assert_same_model(original(tmp_path / "saved").to(device), model)


@pytest.mark.usefixtures("patched")
@pytest.mark.parametrize(
    ("kind", "skip"),
    [("mixtral", ()), ("granitemoe", ()), ("gpt2", ()), ("gpt_oss", ("self_attn", "lm_head"))],
)
def test_experts_and_conv1d(tmp_path, kind, skip):
    mxfp4.nn.quantize_model(model := exact_model(kind), activations="unquantized", skip=skip)
    model.save_pretrained(tmp_path)
    loaded = original(tmp_path)
    assert loaded.state_dict().keys() == model.state_dict().keys()
    assert_answers_as(loaded, model)


@pytest.mark.usefixtures("patched")
def test_rotated_weights_and_another_head(tmp_path):
    (model := quantized(rotation="hadamard32", skip=())).save_pretrained(tmp_path)
    assert_same_model(original(tmp_path), model)
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path)
    tokens = torch.arange(8)[None]
    assert torch.equal(classifier.model(tokens)[0], model.model(tokens)[0])
    assert type(classifier.score) is torch.nn.Linear


@pytest.mark.usefixtures("patched")
def test_a_pipeline():
    from tokenizers import Tokenizer, models

    words = Tokenizer(models.WordLevel({str(n): n for n in range(128)}, "0"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    folder = str(CHECKPOINTS / "quark")
    pipeline = transformers.pipeline("text-generation", folder, tokenizer=tokenizer, device="cpu")
    assert len(settings(pipeline.model)) == 7
    (result,) = pipeline("5", max_new_tokens=1, do_sample=False, return_tensors=True)
    expected = quantized()(torch.tensor([[5]])).logits.argmax().item()
    assert result["generated_token_ids"] == [5, expected]


def test_other_formats_are_left_to_transformers(tmp_path, methods):
    with edited_quantization(copy_of("compressed-tensors", tmp_path)) as config:
        config["config_groups"]["group_0"]["weights"]["num_bits"] = 8
    before = logits(original())
    mxfp4.patch_transformers()
    theirs = methods["compressed-tensors"].from_dict(config)
    assert isinstance(theirs, transformers.CompressedTensorsConfig)
    assert torch.equal(logits(original()), before)


@pytest.mark.usefixtures("patched")
def test_what_we_cannot_run_is_refused_here_too(tmp_path):
    with edited_quantization(folder := copy_of("quark", tmp_path)) as config:
        config["algo_config"] = [{"name": "novel"}]
    with pytest.raises(ValueError, match="transform 'novel'"):
        original(folder)


@pytest.mark.usefixtures("patched")
def test_transformers_sharding_is_refused():
    with pytest.raises(ValueError, match=r"tp_plan.* mxfp4\.nn\.ColwiseParallel"):
        Auto.from_pretrained(CHECKPOINTS / "quark", distributed_config={"tp_size": 1})
