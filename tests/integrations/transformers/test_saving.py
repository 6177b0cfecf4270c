"""`save_pretrained` writes a checkpoint that loads, however the layers came there, or refuses."""

import pickle
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import mxfp4
from mxfp4.nn import quantize_model
from tests.integrations.transformers.hugging_face import (
    TINY,
    Auto,
    assert_answers_as,
    assert_same_model,
    exact_model,
    logits,
    transformers,
)

each_kind = pytest.mark.parametrize("kind", ["llama", "qwen3_moe", "gpt_oss"])


def reloaded(model, folder):
    model.save_pretrained(folder)
    return mxfp4.from_pretrained(folder)


@each_kind
@pytest.mark.parametrize("part", ["model", "model.layers", "model.layers.0.mlp"])
def test_a_model_of_which_a_part_was_quantised(tmp_path, kind, part):
    model = exact_model(kind)
    assert quantize_model(model.get_submodule(part), activations="mxfp4").quantized
    assert torch.equal(logits(reloaded(model, tmp_path)), logits(model))


def test_layers_that_were_put_in_by_hand(tmp_path):
    model = exact_model("qwen3_moe")
    block = model.model.layers[0]
    block.self_attn.q_proj = mxfp4.nn.Linear.from_float(block.self_attn.q_proj)
    block.mlp.experts = mxfp4.nn.Experts.from_float(block.mlp.experts, activations="fp8")
    assert_same_model(reloaded(model, tmp_path), model)


def test_a_model_whose_float_layers_were_put_back(tmp_path):
    model = exact_model("qwen3_moe")
    floats = dict(model.named_modules())
    for name in quantize_model(model).quantized:
        model.set_submodule(name, floats[name])
    model.save_pretrained(tmp_path)
    assert_answers_as(Auto.from_pretrained(tmp_path), model)


def test_a_language_model_that_was_quantised_inside_a_vision_model(tmp_path):
    tower = TINY | {"model_type": "clip_vision_model", "image_size": 8, "patch_size": 4}
    config = transformers.LlavaConfig(
        text_config=TINY | {"model_type": "llama"}, vision_config=tower, image_token_index=63
    )
    model = transformers.LlavaForConditionalGeneration(config).eval()
    quantize_model(model.model.language_model, activations="mxfp4")
    assert_same_model(reloaded(model, tmp_path), model)
    assert (tmp_path / "config.json").read_text().count("config_groups") == 1


@each_kind
@pytest.mark.parametrize("route", ["in place", "loaded", "while loading", "pickled"])
def test_a_mode_and_a_rule_that_were_set_on_the_layers(tmp_path, kind, route):
    (model := exact_model(kind)).save_pretrained(tmp_path / "float")
    quantize_model(model)
    if route == "loaded":
        model = reloaded(model, tmp_path / "first")
    elif route == "while loading":
        config = mxfp4.nn.TransformersConfig()
        model = Auto.from_pretrained(tmp_path / "float", quantization_config=config)
    elif route == "pickled":
        model = pickle.loads(pickle.dumps(model))
    before = logits(model)
    for layer in model.model.layers[0].mlp.modules():
        if isinstance(layer, mxfp4.nn.Linear | mxfp4.nn.Experts):
            layer.activations, layer.rule = "mxfp4", "floor"
    assert not torch.equal(logits(model), before)
    assert_same_model(reloaded(model, tmp_path / "second"), model)


@each_kind
def test_a_state_dict_that_is_passed_is_the_one_saved(tmp_path, kind):
    exact_model(kind).save_pretrained(tmp_path / "float")
    config = mxfp4.nn.TransformersConfig()
    model = Auto.from_pretrained(tmp_path / "float", quantization_config=config)
    other = exact_model(kind)
    other.model.norm.weight.data *= 2
    quantize_model(other)
    model.save_pretrained(tmp_path / "other", state_dict=other.state_dict())
    assert_answers_as(mxfp4.from_pretrained(tmp_path / "other"), other)
    assert_answers_as(reloaded(model, tmp_path / "own"), model)


def test_a_model_that_another_quantiser_loaded_is_refused(tmp_path):
    quantize_model(model := exact_model("llama"), skip=["mlp", "lm_head"])
    model.save_pretrained(tmp_path / "attention")
    quantize_model(mixed := Auto.from_pretrained(tmp_path / "attention"))
    with pytest.raises(ValueError, match=r"through CompressedTensors.*mxfp4\.from_pretrained"):
        mixed.save_pretrained(tmp_path / "all")
    quantize_model(as_advised := mxfp4.from_pretrained(tmp_path / "attention"))
    assert_answers_as(reloaded(as_advised, tmp_path / "all"), model)


def test_stock_transformers_is_told_why_it_cannot_read_gpt_oss(tmp_path):
    quantize_model(model := exact_model("gpt_oss"))
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="Only mxfp4 reads these layers"):
        Auto.from_pretrained(tmp_path)


def test_a_mode_that_does_not_exist_is_refused_before_anything_is_written(tmp_path):
    quantize_model(model := exact_model("llama"))
    model.model.layers[0].mlp.up_proj.activations = "w4a16"
    with pytest.raises(ValueError, match="'w4a16'"):
        model.save_pretrained(tmp_path)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("part", ["", "transformer_blocks"])
def test_a_diffusers_model_is_refused_and_its_state_dict_serves(tmp_path, part):
    diffusers = pytest.importorskip("diffusers")

    def build():
        sizes = {"num_layers": 1, "attention_head_dim": 32, "num_attention_heads": 1}
        return diffusers.DiTTransformer2DModel(**sizes, sample_size=4).eval()

    (model := build()).save_pretrained(tmp_path / "float")
    quantize_model(model.get_submodule(part))
    with pytest.raises(ValueError, match=r"DiTTransformer2DModel.* model\.state_dict\(\)"):
        model.save_pretrained(tmp_path / "packed")
    assert not (tmp_path / "packed").exists()
    quantize_model((other := build()).get_submodule(part))
    other.load_state_dict(model.state_dict())
    inputs = torch.randn(1, 4, 4, 4), torch.tensor([3]), torch.tensor([5])
    assert torch.equal(other(*inputs).sample, model(*inputs).sample)


def test_a_hub_mixin_is_refused_unless_its_own_code_makes_the_layers(tmp_path):
    from huggingface_hub import PyTorchModelHubMixin

    class Net(nn.Module, PyTorchModelHubMixin):
        def __init__(self, is_packed: bool):
            super().__init__()
            self.layer = (mxfp4.nn.Linear if is_packed else nn.Linear)(32, 8)

    quantize_model(replaced := Net(False), activations="mxfp4")
    with pytest.raises(ValueError, match=r"Net\.from_pretrained could not read"):
        replaced.save_pretrained(tmp_path)
    (own := Net(True)).load_state_dict(replaced.state_dict())
    own.save_pretrained(tmp_path)
    x = torch.randn(2, 32)
    assert torch.equal(Net.from_pretrained(tmp_path).layer(x), replaced.layer(x))


def test_a_hub_mixin_that_is_no_module_still_saves(tmp_path):
    from huggingface_hub import PyTorchModelHubMixin

    class Pipeline(PyTorchModelHubMixin):
        def _save_pretrained(self, save_directory):
            (save_directory / "steps").touch()

    mxfp4.nn.Linear(32, 8)
    Pipeline().save_pretrained(tmp_path)
    assert (tmp_path / "steps").exists()


def test_a_ranks_shard_is_refused(tmp_path):
    quantize_model(model := exact_model("llama"))
    style = mxfp4.nn.ColwiseParallel()
    style.src_data_rank = None  # so that no process group is needed
    mesh = SimpleNamespace(ndim=1, device_type="cpu", size=lambda: 2, get_local_rank=lambda: 0)
    style._apply(model.model.layers[0].mlp.up_proj, mesh)
    with pytest.raises(ValueError, match="up_proj holds only this rank's shard"):
        model.save_pretrained(tmp_path)
