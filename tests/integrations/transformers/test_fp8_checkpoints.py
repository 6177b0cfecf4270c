"""W4A8 in checkpoints: what we record, and other producers' FP8 scales."""

import pytest
import torch

import mxfp4
from mxfp4._tools.cli import main
from tests.checkpoints.samples import (
    CHECKPOINTS,
    DOWN,
    UP,
    copy_of,
    edited_quantization,
    edited_tensors,
)
from tests.integrations.transformers.hugging_face import (
    Auto,
    assert_same_model,
    logits,
    notes,
    quantized,
    settings,
)

theirs = pytest.importorskip("compressed_tensors.quantization")

QUARK_FP8 = {"dtype": "fp8_e4m3", "symmetric": True, "is_dynamic": True, "scale_type": "float"}


def preset_inputs(name):
    return theirs.preset_name_to_scheme(name, ["Linear"]).input_activations.model_dump(mode="json")


def with_inputs(producer, inputs, parent):
    folder = copy_of(producer, parent)
    with edited_quantization(folder) as config:
        if producer == "quark":
            config["global_quant_config"]["input_tensors"] = inputs
        else:
            config["config_groups"]["group_0"]["input_activations"] = inputs
    return folder


@pytest.fixture(params=["convert", "quantize_model", "TransformersConfig"])
def written(request, tmp_path):
    source, folder = CHECKPOINTS / "bf16", tmp_path / "w4a8"
    if request.param == "convert":
        assert main(["convert", str(source), str(folder), "--activations", "fp8"]) == 0
    elif request.param == "quantize_model":
        quantized(activations="fp8").save_pretrained(folder)
    else:
        config = mxfp4.nn.TransformersConfig(activations="fp8")
        Auto.from_pretrained(source, quantization_config=config).save_pretrained(folder)
    return folder


def test_the_mode_is_recorded_as_mxfp8_and_comes_back(written, caplog):
    with edited_quantization(written) as config:
        (group,) = theirs.QuantizationConfig.model_validate(config).config_groups.values()
    expected = preset_inputs("MXFP8") | {"zp_dtype": None}  # which symmetric inputs do not use
    assert group.input_activations.model_dump(mode="json") | {"zp_dtype": None} == expected
    assert_same_model(mxfp4.from_pretrained(written), quantized(activations="fp8"))
    assert not notes(caplog)


def test_all_three_modes_in_one_model(tmp_path):
    model = quantized(activations="fp8", skip=["lm_head", "mlp"])
    mxfp4.nn.quantize_model(model, activations="mxfp4", skip=["lm_head", "down_proj"])
    mxfp4.nn.quantize_model(model, activations="unquantized")
    assert len(set(settings(model).values())) == 3
    model.save_pretrained(tmp_path)
    assert_same_model(mxfp4.from_pretrained(tmp_path), model)


def test_mxfp8_from_compressed_tensors_needs_no_note(tmp_path, caplog):
    model = mxfp4.from_pretrained(
        with_inputs("compressed-tensors", preset_inputs("MXFP8"), tmp_path)
    )
    assert_same_model(model, quantized(activations="fp8"))
    assert not torch.equal(logits(model), logits(quantized(activations="unquantized")))
    assert not notes(caplog)


@pytest.mark.parametrize(
    ("producer", "inputs", "is_static"),
    [
        ("compressed-tensors", preset_inputs("FP8"), True),
        ("compressed-tensors", preset_inputs("FP8_DYNAMIC"), False),
        ("compressed-tensors", preset_inputs("FP8_BLOCK"), False),
        ("compressed-tensors", preset_inputs("MXFP8") | {"scale_dtype": None}, False),
        ("quark", QUARK_FP8 | {"qscheme": "per_tensor", "is_dynamic": False}, True),
        ("quark", QUARK_FP8 | {"qscheme": "per_channel", "ch_axis": 1}, False),
        (
            "quark",
            QUARK_FP8
            | {"qscheme": "per_group", "group_size": 32, "scale_calculation_mode": "floor"},
            False,
        ),
    ],
)
def test_other_scales_run_in_our_mode_with_one_note(tmp_path, caplog, producer, inputs, is_static):
    folder = with_inputs(producer, inputs, tmp_path)
    if is_static:
        with edited_tensors(folder) as tensors:
            tensors |= {f"{layer}.input_scale": torch.ones(1) for layer in (UP, DOWN)}
    assert_same_model(mxfp4.from_pretrained(folder), quantized(activations="fp8"))
    (note,) = notes(caplog)
    assert f"{folder} was made for other FP8 activation scales in 7 of its layers" in note


@pytest.mark.parametrize(
    ("producer", "inputs", "words"),
    [
        ("compressed-tensors", preset_inputs("W8A8"), "type = 'int'"),
        ("compressed-tensors", preset_inputs("FP8") | {"symmetric": False}, "symmetric"),
        ("compressed-tensors", preset_inputs("FP8") | {"clip_ratio": 0.9}, "clip_ratio"),
        ("quark", QUARK_FP8 | {"qscheme": "per_tensor", "symmetric": False}, "symmetric"),
        ("quark", QUARK_FP8 | {"qscheme": "per_tensor", "clip_ratio": 0.9}, "clip_ratio"),
    ],
)
def test_other_8_bit_inputs_are_refused_by_name(tmp_path, producer, inputs, words):
    with pytest.raises(ValueError, match=rf"config\.json: .*the input of .*{words}"):
        mxfp4.from_pretrained(with_inputs(producer, inputs, tmp_path))
