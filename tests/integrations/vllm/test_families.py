"""Models whose loaders in vLLM rename, reorder or pass over what we store. All are rotated."""

import importlib.util
import shutil
import sys
from unittest import mock

import pytest
import torch
import transformers
import vllm
from transformers.pytorch_utils import Conv1D
from vllm.config import set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.linear import LinearBase

import mxfp4
from mxfp4._tools.cli import main
from tests.checkpoints.samples import edited_quantization, edited_tensors, tensors_in
from tests.integrations.vllm.checkpoints import add_pre_quant_scales
from tests.integrations.vllm.compare import our_layers
from tests.integrations.vllm.ranks import DEVICE, configs_and_models, load

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="a GPU's attention has no float32")
ONLY_0_26 = pytest.mark.skipif(
    not vllm.__version__.startswith("0.26."), reason="later releases lack this model's own code"
)

UNTIED = {"tie_word_embeddings": False}
TEXT = UNTIED | {
    "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 128,
    "num_attention_heads": 2, "num_key_value_heads": 2,
    "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1,
}  # fmt: skip
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 6, 6]}
TOWER = {"depth": 1, "hidden_size": 64, "num_heads": 2, "intermediate_size": 96}
QWEN = TEXT | {"head_dim": 32, "rope_parameters": ROPE}
VISION_MODELS = {
    "qwen2_vl": QWEN,
    "qwen2_5_vl": QWEN,
    "qwen3_vl_moe": QWEN | EXPERTS | {"norm_topk_prob": True},
    "qwen3_5": TEXT | {"head_dim": 32, "layer_types": ["linear_attention", "full_attention"]},
}
TEXT_MODELS = {
    "bloom": {"hidden_size": 64, "n_head": 2, "vocab_size": 128},
    "llama4_text": TEXT | {
        "head_dim": 32, "intermediate_size_mlp": 96, "moe_layers": [],
        "interleave_moe_layer_step": 3,
    },
    "laguna": TEXT | EXPERTS | {"head_dim": 32, "shared_expert_intermediate_size": 32},
    "gpt2": {"n_embd": 64, "n_head": 2, "n_layer": 1, "vocab_size": 128} | UNTIED,
    "stablelm": TEXT,
    "qwen2_moe": TEXT | EXPERTS | {"shared_expert_intermediate_size": 32},
    "zamba2": TEXT | {
        "layers_block_type": ["mamba", "hybrid"], "n_mamba_heads": 2, "adapter_rank": 32,
        "use_shared_attention_adapter": True,
    },
    "jamba": TEXT | {
        "attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1, "mamba_dt_rank": 32,
    },
    "mamba": {"hidden_size": 64, "num_hidden_layers": 1, "vocab_size": 128, "time_step_rank": 32},
    "flex_olmo": TEXT | {"num_experts": 4, "num_experts_per_tok": 2},
}  # fmt: skip
PROMPT = torch.arange(3, 12)


def new_model(family):
    if family in TEXT_MODELS:
        config = transformers.AutoConfig.for_model(family, **TEXT_MODELS[family])
        return transformers.AutoModelForCausalLM.from_config(config)
    tower = TOWER | ({"embed_dim": 64} if family == "qwen2_vl" else {"out_hidden_size": 64})
    config = transformers.AutoConfig.for_model(
        family, text_config=VISION_MODELS[family], vision_config=tower, **UNTIED
    )
    return transformers.AutoModelForImageTextToText.from_config(config)


@torch.no_grad()
def convert(family, parent, *options):
    """The float model's weights are ones that MXFP4 holds once they are rotated."""
    torch.manual_seed(0)
    model = new_model(family)
    for parameter in model.parameters():
        if parameter.ndim > 1 or not parameter.any():  # zeros would hide a lost bias
            parameter.normal_(0, 0.1)
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear | Conv1D):
            weight = layer.weight.T if isinstance(layer, Conv1D) else layer.weight
            if weight.shape[1] % 32 == 0:
                weight[:] = mxfp4.quantize(weight, rotation="hadamard32").dequantize(weight.dtype)
    model.save_pretrained(parent / "float")
    assert not main(
        ["convert", str(parent / "float"), str(parent / "mxfp4"), "--rotation", *options]
    )
    return parent / "mxfp4"


def options_for(family):
    options = {"dtype": "float32", "compilation_config": {"custom_ops": ["none"]}}
    return options | {"language_model_only": family in VISION_MODELS}


@pytest.fixture(autouse=True)
def _without_torchvision(monkeypatch):
    """vLLM imports Qwen's image processors, which import it. No image is processed here."""
    if not importlib.util.find_spec("torchvision"):
        assert not transformers.utils.is_torchvision_available()  # transformers remembers that
        for name in "", ".transforms", ".transforms.v2", ".transforms.v2.functional":
            monkeypatch.setitem(sys.modules, f"torchvision{name}", mock.MagicMock(__spec__=None))


def attend(self, query, key, value):
    """For one prompt. vLLM's own attention is compiled."""
    heads = (
        part.unflatten(1, (-1, self.head_size)).transpose(0, 1) for part in (query, key, value)
    )
    mask = torch.full((len(query), len(query)), -torch.inf).triu(1)
    if self.impl.alibi_slopes is not None:
        mask = mask + self.impl.alibi_slopes[:, None, None] * torch.arange(len(query))
    result = torch.nn.functional.scaled_dot_product_attention(*heads, mask, scale=self.impl.scale)
    return result.transpose(0, 1).flatten(1)


@torch.inference_mode()
def logits_of(folder):
    """Ask first: vLLM replaces some of transformers' config classes as it loads a model."""
    return mxfp4.from_pretrained(folder, dtype=torch.float32)(input_ids=PROMPT[None]).logits[0]


@torch.inference_mode()
def assert_logits(expected, family, folder):
    ((config, model),) = configs_and_models(folder, **options_for(family))
    assert our_layers(model)
    attention = mock.patch.object(Attention, "forward", attend)
    with attention, set_current_vllm_config(config), set_forward_context(None, config):
        actual = model.compute_logits(model(PROMPT, torch.arange(len(PROMPT)), None))
    assert (actual - expected).norm() < 1e-3 * expected.norm()


@pytest.mark.parametrize(
    "family",
    [
        *("qwen2_vl", "qwen2_5_vl", "qwen3_vl_moe"),  # "lm_head." is renamed, with its dot
        *("gpt2", "stablelm"),  # the head is called ".lm_head"
        *("bloom", "llama4_text"),  # rows are reordered by the layer's name
        "laguna",  # the routing bias is stored among the experts
        pytest.param("flex_olmo", marks=ONLY_0_26),  # the experts are built in float
    ],
)
def test_logits(family, tmp_path):
    folder = convert(family, tmp_path)
    add_pre_quant_scales(smoothed := shutil.copytree(folder, tmp_path / "smoothed"))
    for each, expected in [(each, logits_of(each)) for each in (folder, smoothed)]:
        assert_logits(expected, family, each)


def test_a_router_that_was_converted_too(tmp_path):
    """vLLM's Qwen builds its routers in float."""
    folder = convert("qwen2_moe", tmp_path, "--skip", "lm_head")
    assert any("shared_expert_gate.weight_packed" in name for name in tensors_in(folder))
    assert_logits(logits_of(folder), "qwen2_moe", folder)


def test_a_renamed_head_that_was_converted_too(tmp_path):
    folder = convert("qwen2_5_vl", tmp_path, "--skip", "*visual*")
    assert_logits(logits_of(folder), "qwen2_5_vl", folder)


@pytest.mark.parametrize(
    "family",
    [
        "qwen3_5",
        "zamba2",  # its adapters are renamed by "0.weight" and "1.weight"
        *(pytest.param(family, marks=ONLY_0_26) for family in ("jamba", "mamba")),  # float mixers
    ],
)
@torch.inference_mode()
def test_the_layers_of_recurrent_models(family, tmp_path):
    """Their scans need compiled kernels, so each layer is compared with the float model's."""
    (model,) = load(convert(family, tmp_path), **options_for(family))
    (floats,) = load(tmp_path / "float", quantization=None, **options_for(family))
    for name, layer in model.named_modules():
        if isinstance(layer, LinearBase) and "conv1d" not in name:
            x, other = torch.randn(4, layer.input_size), floats.get_submodule(name)
            actual, expected = (each.quant_method.apply(each, x) for each in (layer, other))
            assert (actual - expected).norm() < 1e-3 * expected.norm(), name


@ONLY_0_26
def test_a_layer_that_is_built_in_float_still_has_its_tensors_checked(tmp_path):
    folder, layer = convert("mamba", tmp_path), "backbone.layers.0.mixer.x_proj"
    with edited_tensors(folder) as tensors:
        tensors[f"{layer}.hadamard32_input.weight"].neg_()
    with pytest.raises(ValueError, match="x_proj'; it is not Hadamard's matrix"):
        load(folder)
    with edited_tensors(folder) as tensors:
        del tensors[f"{layer}.weight_scale"]
    with pytest.raises(ValueError, match="x_proj', since some or all of its weight_scale was"):
        load(folder)
    with edited_quantization(folder) as config:
        config["ignore"].append("re:.*mixer")
        del config["transform_config"]
    with pytest.raises(ValueError, match="stored in MXFP4 but is not so by the config"):
        load(folder)
