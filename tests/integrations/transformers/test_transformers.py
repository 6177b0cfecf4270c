"""`from_pretrained`, and quantising a model as transformers loads it."""

import copy
import functools
import json
import runpy

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode

import mxfp4
from mxfp4._tools.cli import main
from tests.checkpoints.samples import (
    CHECKPOINTS,
    DOWN,
    PRODUCERS,
    UP,
    copy_of,
    edited_json,
    edited_quantization,
    edited_tensors,
    shard,
    tensors_in,
)
from tests.integrations.transformers.hugging_face import (
    Auto,
    assert_near,
    assert_same_model,
    logits,
    original,
    quantized,
    settings,
    transformers,
)

OPTIONS = [
    {"activations": "mxfp4"},
    {"activations": "unquantized", "skip": "mlp"},
    {"activations": "mxfp4", "rule": "ceil", "rotation": "hadamard32"},
]
SIZES = {
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "eos_token_id": 1,
}


@pytest.mark.parametrize("producer", PRODUCERS)
def test_a_checkpoint_runs_and_generates(device, producer):
    model = mxfp4.from_pretrained(CHECKPOINTS / producer, device=device)
    assert_same_model(model, quantized(device=device))
    prompt = torch.arange(4, device=device)[None]
    assert model.generate(prompt, min_new_tokens=3, max_new_tokens=3).shape == (1, 7)


def test_quark_computes_the_same(device):
    theirs = load_file(CHECKPOINTS / "quark-decoded.safetensors")["logits"]
    assert_near(logits(mxfp4.from_pretrained(CHECKPOINTS / "quark", device=device)), theirs)


def test_compressed_tensors_decodes_and_computes_the_same():
    pytest.importorskip("compressed_tensors")
    folder = CHECKPOINTS / "compressed-tensors"
    ours, theirs = mxfp4.from_pretrained(folder), Auto.from_pretrained(folder)
    assert_near(logits(ours), logits(theirs))  # which also makes it decode its weights
    assert len(settings(ours)) == 7
    for name in settings(ours):
        weight = ours.get_submodule(name).weight.unpack()
        assert torch.equal(weight.dequantize(), theirs.get_submodule(name).weight)


def test_no_weight_is_ever_held_as_floats():
    sizes = set()

    class Watcher(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and result.is_floating_point() and result.is_cpu:
                sizes.add(result.untyped_storage().nbytes() // result.itemsize)
            return result

    with Watcher():
        model = mxfp4.from_pretrained(CHECKPOINTS / "quark")
        assert 160 * 64 not in sizes
        model.get_submodule(UP).weight.unpack().dequantize()
        assert 160 * 64 in sizes


def test_quark_settings_hold_for_each_layer(tmp_path):
    folder = copy_of("quark", tmp_path)
    with edited_quantization(folder) as config:
        everywhere = config["global_quant_config"]
        config["layer_quant_config"] = {"*down_proj": everywhere | {"input_tensors": None}}
        everywhere["input_tensors"]["scale_calculation_mode"] = "floor"
    found = settings(mxfp4.from_pretrained(folder))
    assert (found[UP], found[DOWN]) == (("mxfp4", "floor", None), ("unquantized", "even", None))


def test_the_closest_config_group_holds(tmp_path):
    folder = copy_of("compressed-tensors", tmp_path)
    with edited_quantization(folder) as config:
        groups = config["config_groups"]
        groups["w4a16"] = groups["group_0"] | {"targets": ["re:.*down"], "input_activations": None}
    found = settings(mxfp4.from_pretrained(folder))
    assert (found[UP][0], found[DOWN][0]) == ("mxfp4", "unquantized")


@pytest.mark.parametrize("producer", PRODUCERS)
def test_a_bf16_layer_that_the_config_does_not_exclude_loads_as_bf16(tmp_path, producer):
    folder = copy_of(producer, tmp_path)
    with edited_tensors(folder) as tensors:
        del tensors[f"{UP}.weight_scale"]
        tensors.pop(f"{UP}.weight_packed", None)
        tensors[f"{UP}.weight"] = tensors_in(CHECKPOINTS / "bf16")[f"{UP}.weight"]
    assert_same_model(mxfp4.from_pretrained(folder), quantized(skip=["lm_head", "up_proj"]))


def test_shards_windows_text_and_an_awkward_path(tmp_path):
    folder = copy_of("quark", tmp_path / "mes modèles")
    shard(folder)
    with edited_json(folder / "generation_config.json") as config:
        config["max_new_tokens"] = 5
    for file in folder.glob("*.json"):
        file.write_text(file.read_text(), "utf-8-sig", newline="\r\n")
    model = mxfp4.from_pretrained(str(folder))
    assert_same_model(model, quantized())
    assert model.generation_config.max_new_tokens == 5


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_another_dtype(dtype):
    model = mxfp4.from_pretrained(CHECKPOINTS / "quark", dtype=dtype)
    assert logits(model).dtype == dtype
    assert logits(model).isfinite().all()


@pytest.mark.parametrize("options", OPTIONS)
def test_save_pretrained_round_trips(tmp_path, options):
    model = quantized(**options)
    model.save_pretrained(tmp_path, max_shard_size="20kB")
    assert_same_model(mxfp4.from_pretrained(tmp_path), model)


def test_each_model_in_a_wrapper_saves_whole(tmp_path):
    first, second, left = original(), original(), original()
    inner = torch.nn.Sequential(first)
    wrapper = torch.nn.ModuleDict({"inner": inner, "second": second, "left": left})
    mxfp4.nn.quantize_model(wrapper, activations="mxfp4", skip=["lm_head", "left", "inner.*.mlp"])
    mxfp4.nn.quantize_model(inner, activations="unquantized")
    assert not hasattr(left.config, "quantization_config")
    for name, model in ("first", first), ("second", second):
        model.save_pretrained(tmp_path / name)
        assert_same_model(mxfp4.from_pretrained(tmp_path / name), model)
        assert_near(logits(Auto.from_pretrained(tmp_path / name)), logits(model))


@pytest.mark.parametrize("rotation", [None, "hadamard32"])
def test_quantising_the_base_model_lets_either_be_saved(tmp_path, rotation):
    model, tokens = original(), torch.arange(8)[None]
    mxfp4.nn.quantize_model(model.model, activations="mxfp4", rotation=rotation, skip="mlp")
    mxfp4.nn.quantize_model(model.model, activations="unquantized", skip="down_proj")
    for name, saved in ("whole", model), ("base", model.model):
        saved.save_pretrained(tmp_path / name)
        assert torch.equal(mxfp4.from_pretrained(tmp_path / name)(tokens)[0], saved(tokens)[0])


def test_transformers_finds_the_head_of_a_quantised_base_model(tmp_path):
    model = original()
    mxfp4.nn.quantize_model(model.model, skip="down_proj")
    model.save_pretrained(tmp_path)
    assert_near(logits(Auto.from_pretrained(tmp_path)), logits(model))


def test_an_empty_model_in_a_wrapper_keeps_its_ties():
    config = transformers.LlamaConfig(**SIZES, tie_word_embeddings=True)
    with torch.device("meta"):
        model = Auto.from_config(config)
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())  # as before loading
    report = mxfp4.nn.quantize_model(torch.nn.Sequential(model), skip=())
    assert report.skipped == {"0.lm_head": "its weight is tied to 0.model.embed_tokens.weight"}


def test_the_default_mode_while_loading_is_w4a16(caplog):
    config = mxfp4.nn.TransformersConfig()
    model = Auto.from_pretrained(CHECKPOINTS / "bf16", quantization_config=config)
    assert_same_model(model, quantized(activations="unquantized"))
    assert not caplog.records


def test_mixed_settings_round_trip(tmp_path):
    model = quantized(rotation="hadamard32", skip=["lm_head", "mlp"])
    mxfp4.nn.quantize_model(model, activations="unquantized", rule="rceil")
    model.save_pretrained(tmp_path)
    assert len(set(settings(model).values())) == 2
    assert_same_model(mxfp4.from_pretrained(tmp_path), model)


@pytest.mark.parametrize("options", OPTIONS)
def test_quantising_while_loading(tmp_path, options):
    config = mxfp4.nn.TransformersConfig(**options)
    model = Auto.from_pretrained(CHECKPOINTS / "bf16", quantization_config=config)
    assert_same_model(model, quantized(**options))
    assert_same_model(copy.deepcopy(model), model)
    model.save_pretrained(tmp_path)
    assert_same_model(mxfp4.from_pretrained(tmp_path), model)


@pytest.mark.parametrize(
    ("kind", "extra"),
    [
        ("qwen2", {"tie_word_embeddings": True}),  # biases, and a tied head
        ("phi3", {}),  # fused projections
        ("gpt_neox", {}),  # a head of another name
        ("mixtral", {"num_local_experts": 2}),  # experts
    ],
)
def test_every_route_agrees_on_other_architectures(tmp_path, kind, extra):
    config = transformers.AutoConfig.for_model(kind, **SIZES, **extra)
    floats = Auto.from_config(config, dtype=torch.bfloat16)
    for name, parameter in floats.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_()
    floats.save_pretrained(tmp_path / "bf16")
    expected = quantized(tmp_path / "bf16", activations="unquantized")
    expected.save_pretrained(tmp_path / "saved")
    assert main(["convert", str(tmp_path / "bf16"), str(tmp_path / "converted")]) == 0
    for model in (
        mxfp4.from_pretrained(tmp_path / "saved"),
        mxfp4.from_pretrained(tmp_path / "converted"),
        Auto.from_pretrained(tmp_path / "bf16", quantization_config=mxfp4.nn.TransformersConfig()),
    ):
        assert_same_model(model, expected)


def test_experts_that_are_ordinary_layers_run(tmp_path):
    config = transformers.SwitchTransformersConfig(
        vocab_size=32, d_model=32, d_ff=32, num_layers=2, num_decoder_layers=2, num_experts=2
    )
    config.encoder_sparse_step = config.decoder_sparse_step = 2
    model = transformers.SwitchTransformersEncoderModel(config).eval()
    assert any(
        ".experts." in name for name in mxfp4.nn.quantize_model(model, skip="router").quantized
    )
    model.save_pretrained(tmp_path)
    tokens = torch.arange(8)[None]
    assert torch.equal(mxfp4.from_pretrained(tmp_path)(tokens)[0], model(tokens)[0])


def test_a_whole_model_compiles():
    torch.compiler.reset()
    model = mxfp4.from_pretrained(CHECKPOINTS / "quark")
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    assert torch.equal(logits(compiled), logits(model))


@pytest.mark.parametrize(
    ("producer", "path", "value", "words"),
    [
        ("quark", "quant_method", "awq", "'awq'"),
        ("quark", "algo_config", [{"name": "rotation", "r4": True}], "transform 'rotation'"),
        ("quark", "softmax_quant_spec", {"dtype": "fp8_e4m3"}, "softmax_quant_spec"),
        ("quark", "global_quant_config.input_tensors.dtype", "fp8_e5m2", "fp8_e5m2"),
        ("quark", "global_quant_config.input_tensors.is_dynamic", False, "is_dynamic"),
        ("quark", "global_quant_config.input_tensors.scale_calculation_mode", "odd", "'odd'"),
        ("quark", "global_quant_config", None, "malformed"),
        ("compressed-tensors", "config_groups.group_0.input_activations.num_bits", 6, "num_bits"),
        ("compressed-tensors", "config_groups.group_0.targets", ["Conv1D"], "no config group"),
        ("compressed-tensors", "config_groups.group_0.targets", ["re:("], "regular expression"),
        ("compressed-tensors", "mxfp4", {"version": 2}, "upgrade mxfp4"),
        ("quark", "algo_config", [{"name": "novel"}], "transform 'novel'"),
        ("quark", "global_quant_config.input_tensors.qscheme", "per_tensor", "qscheme"),
        (
            "compressed-tensors",
            "config_groups.attention",
            {"targets": ["LlamaAttention"], "input_activations": {"num_bits": 8}},
            "'attention', which has no weights, with input_activations",
        ),
    ],
)
def test_settings_that_cannot_be_run_are_refused_by_name(tmp_path, producer, path, value, words):
    folder = copy_of(producer, tmp_path)
    with edited_quantization(folder) as section:
        *parents, key = path.split(".")
        for parent in parents:
            section = section[parent]
        section[key] = value
    with pytest.raises(ValueError, match=rf"config\.json: .*{words}"):
        mxfp4.from_pretrained(folder)


@pytest.mark.parametrize(
    ("producer", "path"),
    [
        ("quark", ""),
        ("quark", "export"),
        ("quark", "global_quant_config"),
        ("quark", "global_quant_config weight"),
        ("quark", "global_quant_config input_tensors"),
        ("compressed-tensors", ""),
        ("compressed-tensors", "transform_config"),
        ("compressed-tensors", "config_groups group_0"),
        ("compressed-tensors", "config_groups group_0 weights"),
        ("compressed-tensors", "config_groups group_0 input_activations"),
    ],
)
def test_an_unknown_setting_is_refused_by_name_unless_it_is_off(tmp_path, producer, path):
    folder = copy_of(producer, tmp_path)

    def set_to(value):
        with edited_quantization(folder) as config:
            functools.reduce(dict.get, path.split(), config)["clip_ratio"] = value

    set_to(None)
    assert_same_model(mxfp4.from_pretrained(folder), quantized())
    set_to(0.9)
    with pytest.raises(ValueError, match=r"config\.json: .*'clip_ratio'"):
        mxfp4.from_pretrained(folder)


def codes_and_scales(stem, *shape):
    weight = mxfp4.quantize(torch.randn(shape))
    return {f"{stem}.weight": weight.codes, f"{stem}.weight_scale": weight.scales}


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (codes_and_scales(UP, 160, 96), rf"'{UP}.weight' has shape \[160, 96\]"),
        (codes_and_scales("model.layers.0.mlp.experts.0.w1", 8, 32), "0.w1.*no layer for it"),
        (codes_and_scales("model.embed_tokens", 128, 64), "embed_tokens.*Embedding"),
        (codes_and_scales("model.extra", 8, 32), "model.extra.*no layer for it"),
        ({"model.norm.weight": torch.ones(63)}, r"'model.norm.weight' has shape \[63\]"),
        ({"model.norm.weight": None}, "'model.norm.weight', which is missing"),
        ({f"{UP}.weight": None, f"{UP}.weight_scale": None}, f"'{UP}.weight', which is missing"),
        ({f"{UP}.input_scale": torch.ones(1)}, f"unknown tensor '{UP}.input_scale'"),
        (
            {"lm_head.weight": torch.ones(128, 64).to(torch.float8_e4m3fn)},
            "lm_head.*another format",
        ),
        ({"lm_head.weight": torch.ones(128, 64, dtype=torch.int16)}, "lm_head.*another format"),
    ],
)
def test_tensors_that_do_not_fit_are_refused_by_name(tmp_path, change, words):
    folder = copy_of("quark", tmp_path)
    tensors = {name: t for name, t in (tensors_in(folder) | change).items() if t is not None}
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(ValueError, match=rf"quark.*{words}"):
        mxfp4.from_pretrained(folder)


def test_a_path_that_is_no_mxfp4_model(tmp_path):
    with pytest.raises(ValueError, match="no MXFP4 weights"):
        mxfp4.from_pretrained(CHECKPOINTS / "bf16")
    with pytest.raises(ValueError, match="name a model's folder"):
        mxfp4.from_pretrained(CHECKPOINTS / "mlx.safetensors")
    with pytest.raises(ValueError, match=r"config\.json: it is missing"):
        mxfp4.from_pretrained(tmp_path)
    with pytest.raises(FileNotFoundError, match="absent"):
        mxfp4.from_pretrained(tmp_path / "absent")


def test_a_checkpoints_own_code_never_runs(tmp_path):
    folder, trace = copy_of("quark", tmp_path), tmp_path / "ran"
    (folder / "custom_generate").mkdir()
    for name in "custom.py", "custom_generate/generate.py":
        (folder / name).write_text(f"open({json.dumps(str(trace))}, 'w').close()")
    with edited_json(folder / "config.json") as config:
        config["auto_map"] = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
    assert_same_model(mxfp4.from_pretrained(folder), quantized())
    with edited_json(folder / "config.json") as config:
        config["model_type"] = "custom"
    with pytest.raises(ValueError, match="own code is never run"):
        mxfp4.from_pretrained(folder)
    assert not trace.exists()


@pytest.mark.parametrize(
    "arguments", [{"tp_plan": "auto"}, {"tp_size": 2}, {"distributed_config": {"tp_size": 2}}]
)
def test_transformers_sharding_is_refused_before_it_starts(arguments):
    with pytest.raises(ValueError, match=r"tp_plan.* mxfp4\.nn\.ColwiseParallel"):
        mxfp4.from_pretrained(CHECKPOINTS / "quark", **arguments)


def test_transformers_sharding_is_refused_while_quantising():
    options = {"quantization_config": mxfp4.nn.TransformersConfig()}
    with pytest.raises(ValueError, match=r"tp_plan.* mxfp4\.nn\.ColwiseParallel"):
        Auto.from_pretrained(CHECKPOINTS / "bf16", distributed_config={"tp_size": 1}, **options)


@pytest.mark.parametrize("change", ["gone", "other arguments"])
def test_a_transformers_whose_internals_differ_is_refused_by_name(monkeypatch, change):
    from mxfp4._integrations.transformers import internals

    name = "transformers.core_model_loading.rename_source_key"
    if change == "gone":
        monkeypatch.delattr(name)
    else:
        monkeypatch.setattr(name, lambda key, steps: key)
    with pytest.raises(ImportError, match=r"cannot work with transformers 5.*:rename_source_key"):
        runpy.run_path(internals.__file__)
