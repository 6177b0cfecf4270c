"""A config means to us what it means to transformers and compressed-tensors."""

import math
import sys

import pytest
import torch

import mxfp4
from mxfp4._tools.cli import main
from tests.checkpoints.samples import (
    CHECKPOINTS,
    DOWN,
    UP,
    copy_of,
    edited_json,
    edited_quantization,
    edited_tensors,
    shard,
)
from tests.integrations.transformers.hugging_face import (
    Auto,
    assert_near,
    assert_same_model,
    logits,
    quantized,
    settings,
    transformers,
)

SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2}
TEXT = SIZES | {"vocab_size": 128, "num_hidden_layers": 1, "num_key_value_heads": 2}
# LLaVA's up_proj in its files, and in the model.
STORED, LOADED = f"language_model.{UP}", "model.language_model.layers.0.mlp.up_proj"


def convert(source, *flags):
    """To W4A4 unless the flags say otherwise, as the producers' checkpoints are."""
    arguments = str(source), str(source.with_name("converted")), "--activations", "mxfp4", *flags
    assert main(["convert", *arguments]) == 0
    return source.with_name("converted")


def set_groups(folder, *groups):
    """Each group is its activation mode and then its targets. Returns the config."""
    with edited_quantization(folder) as config:
        w4a4 = config["config_groups"]["group_0"]
        modes = {"mxfp4": w4a4, "unquantized": w4a4 | {"input_activations": None}}
        config["config_groups"] = {
            f"group_{number}": modes[mode] | {"targets": targets}
            for number, (mode, *targets) in enumerate(groups)
        }
    return config


def in_w4a4(model):
    return [name for name, (mode, *_) in settings(model).items() if mode == "mxfp4"]


@pytest.mark.parametrize(
    "targets",
    [
        ("re:.*proj$", "re:.*down_proj$"),
        ("re:.*down_proj$", "re:.*proj$"),
        ("Linear", "Linear"),
        ("Linear", "Module"),
        ("re:.*", DOWN),
        ("re:.*mlp", "Linear"),
    ],
)
def test_overlapping_groups_are_settled_as_compressed_tensors_does(tmp_path, targets):
    theirs = pytest.importorskip("compressed_tensors.quantization")
    folder, twin = (
        copy_of("compressed-tensors", tmp_path),
        Auto.from_pretrained(CHECKPOINTS / "bf16"),
    )
    config = set_groups(folder, ("mxfp4", targets[0]), ("unquantized", targets[1]))
    config["ignore"] += ["re:.*(?<!proj)$"]  # it would also quantise embeddings and attention
    theirs.apply_quantization_config(twin, theirs.QuantizationConfig.model_validate(config))
    layers = {name: module for name, module in twin.named_modules() if name.endswith("proj")}
    expected = [name for name, m in layers.items() if m.quantization_scheme.input_activations]
    assert in_w4a4(mxfp4.from_pretrained(folder)) == expected


@pytest.fixture
def llava(tmp_path):
    """A model whose layers transformers renames as it loads them."""
    vision = SIZES | {"num_hidden_layers": 1, "image_size": 16, "patch_size": 8}
    config = transformers.LlavaConfig(
        text_config=TEXT | {"model_type": "llama"},
        vision_config=vision | {"model_type": "clip_vision_model"},
    )
    transformers.LlavaForConditionalGeneration(config).save_pretrained(tmp_path / "llava")
    return tmp_path / "llava"


@pytest.mark.parametrize("others", ["Linear", "re:.*"])
@pytest.mark.parametrize("name", [STORED, LOADED])
def test_a_group_may_use_either_name_of_a_layer(llava, name, others):
    folder = convert(llava)
    assert f"{STORED}.weight" in mxfp4.load(folder)
    set_groups(folder, ("mxfp4", name), ("unquantized", others))
    assert in_w4a4(mxfp4.from_pretrained(folder)) == [LOADED]


def test_patterns_that_disagree_between_a_layers_names_are_refused(llava):
    folder = convert(llava)
    groups = ("mxfp4", "re:language_model"), ("unquantized", "re:model.language_model", "Linear")
    set_groups(folder, *groups)
    with pytest.raises(ValueError, match="'group_0' and 'group_1' disagree"):
        mxfp4.from_pretrained(folder)


@pytest.mark.parametrize("name", [STORED, LOADED])
def test_quark_may_use_either_name_of_a_layer(llava, tmp_path, name):
    folder = convert(llava)
    with edited_quantization(copy_of("quark", tmp_path)) as quark:
        w4a4 = quark["global_quant_config"]
    with edited_json(folder / "config.json") as config:
        config["quantization_config"] = quark | {
            "global_quant_config": w4a4 | {"input_tensors": None},
            "layer_quant_config": {name.replace("0", "*"): w4a4},
        }
    assert in_w4a4(mxfp4.from_pretrained(folder)) == [LOADED]


@pytest.mark.parametrize("name", [STORED, LOADED])
def test_a_rotation_may_use_either_name_of_a_layer(llava, name):
    folder = convert(llava, "--rotation")
    with edited_tensors(folder) as tensors:
        for matrix in [key for key in tensors if "hadamard32" in key]:
            del tensors[matrix]
    with edited_quantization(folder) as config:
        for use in config["transform_config"]["config_groups"]["hadamard32"]["apply"]:
            use["targets"] = [name]
    found = settings(mxfp4.from_pretrained(folder))
    assert [layer for layer, (*_, rotation) in found.items() if rotation] == [LOADED]
    if name == STORED:
        assert mxfp4.load(folder)[f"{STORED}.weight"].rotation == "hadamard32"
    else:
        with pytest.raises(ValueError, match="no stored layer is among its targets"):
            mxfp4.load(folder)


def test_mixed_settings_of_renamed_layers_round_trip(llava, tmp_path):
    model = transformers.LlavaForConditionalGeneration.from_pretrained(llava, use_kernels=False)
    mxfp4.nn.quantize_model(model, rotation="hadamard32", skip=["lm_head", "mlp"])
    mxfp4.nn.quantize_model(model, activations="unquantized")
    model.save_pretrained(tmp_path / "saved")
    assert_same_model(mxfp4.from_pretrained(tmp_path / "saved"), model)


def test_transformers_reads_a_converted_model_whose_vision_tower_was_left(llava):
    folder, kind = convert(llava, "--activations", "unquantized"), "LlavaForConditionalGeneration"
    ours = mxfp4.from_pretrained(folder, dtype=torch.bfloat16)
    assert all("language_model" in name for name in settings(ours))
    theirs, info = getattr(transformers, kind).from_pretrained(
        folder, dtype=torch.bfloat16, output_loading_info=True
    )
    assert not info["missing_keys"]
    assert_near(logits(theirs.bfloat16()), logits(ours))  # 5.16 does not cast renamed tensors


def test_an_infinity_as_transformers_writes_it(tmp_path):
    sizes = {"num_heads": 4, "head_dim": 32, "n_groups": 1, "state_size": 16, "chunk_size": 8}
    config = transformers.Mamba2Config(vocab_size=128, hidden_size=64, num_hidden_layers=1, **sizes)
    Auto.from_config(config).save_pretrained(source := tmp_path / "mamba2")
    assert "__float__" in (source / "config.json").read_text()
    model = mxfp4.from_pretrained(convert(source))
    assert model.config.time_step_limit[1] == math.inf
    assert_same_model(model, quantized(source))


def test_a_mistral_config_with_layer_types_is_ministral(tmp_path):
    """transformers reads it so, and a Mistral would ignore which layers have a window."""
    config = transformers.MistralConfig(**TEXT, head_dim=32, sliding_window=4)
    Auto.from_config(config).save_pretrained(source := tmp_path / "mistral")
    windowed = logits(quantized(source))
    with edited_json(source / "config.json") as config:
        config["layer_types"] = ["full_attention"]
    model = mxfp4.from_pretrained(convert(source))
    assert_same_model(model, quantized(source))
    assert not torch.equal(logits(model), windowed)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"num_hidden_layers": 10**6}, "num_hidden_layers is 1000000; the limit"),
        ({"model_type": "qwen2", "num_hidden_layers": 10**12}, "num_hidden_layers is"),
        ({"text_config": {"n_layer": 10**9}}, "n_layer is"),
        ({"num_hidden_layers": 10_000}, "far more than the checkpoint's 12 tensors"),
        (
            {"model_type": "switch_transformers", "num_experts": 10**9}
            | {"architectures": ["SwitchTransformersModel"]},
            "far more than the checkpoint's 12 tensors",
        ),
        ({"configuration_files": ["config.4.0.0.json"]}, "'configuration_files'"),
        ({"hidden_size": "64\x1b[2J\n"}, "transformers rejects it"),
    ],
)
def test_an_absurd_config_gets_one_line(tmp_path, capsys, change, words):
    for name in "bf16", "quark":
        with edited_json(copy_of(name, tmp_path) / "config.json") as config:
            config |= change
    with pytest.raises(ValueError, match=rf"config\.json: .*{words}"):
        mxfp4.from_pretrained(tmp_path / "quark")
    assert main(["convert", str(tmp_path / "bf16"), str(tmp_path / "out")]) == 1
    line = capsys.readouterr().err.partition("mxfp4 convert: error: ")[2].removesuffix("\n")
    assert words in line
    assert line.isprintable()


def test_only_running_its_checkpoints_needs_compressed_tensors(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "compressed_tensors", None)
    shard(source := copy_of("bf16", tmp_path))
    folder = convert(source, "--rotation")
    assert mxfp4.load(folder)[f"{UP}.weight"].rotation == "hadamard32"
    assert_same_model(mxfp4.from_pretrained(CHECKPOINTS / "quark"), quantized())
    with pytest.raises(ImportError, match="pip install compressed-tensors"):
        mxfp4.from_pretrained(folder)
