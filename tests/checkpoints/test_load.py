"""`mxfp4.load` on each layout, against its producer's decoding where that can be had."""

import os
import pickle

import pytest
import torch
from safetensors.torch import load_file, save_file

import mxfp4
from tests.checkpoints.samples import (
    CHECKPOINTS,
    PRODUCERS,
    UP,
    copy_of,
    edited_tensors,
    shard,
    tensors_in,
    write_gguf,
)
from tests.support import answer, assert_right, assert_same_bytes, spread, values_of


def weights_in(path):
    return {name: t for name, t in mxfp4.load(path).items() if isinstance(t, mxfp4.MXFP4Tensor)}


def assert_same_weights(actual, expected):
    assert actual.keys() == expected.keys()
    for name in expected:
        assert_same_bytes(actual[name], expected[name])


@pytest.mark.parametrize("producer", PRODUCERS)
def test_a_checkpoint_has_the_names_of_its_original(device, producer):
    original, loaded = tensors_in(CHECKPOINTS / "bf16"), mxfp4.load(CHECKPOINTS / producer)
    assert sorted(loaded) == sorted(original)
    for name, values in original.items():
        if "_proj" in name:
            # Values and not bytes, because Quark drops the sign of some zeros.
            assert torch.equal(values_of(loaded[name]), values_of(mxfp4.quantize(values)))
        else:
            assert torch.equal(loaded[name], values)
    x, weight = torch.randn(3, 64, device=device), loaded[f"{UP}.weight"].to(device)
    assert_right(mxfp4.linear(x, weight), answer(x, weight))


def test_quark():
    decoded = load_file(CHECKPOINTS / "quark-decoded.safetensors")
    weights = weights_in(CHECKPOINTS / "quark")
    assert weights.keys() == decoded.keys() - {"logits"}
    for name, weight in weights.items():
        assert torch.equal(weight.dequantize(), decoded[name])


def test_mlx():
    loaded = mxfp4.load(CHECKPOINTS / "mlx.safetensors")
    assert sorted(loaded) == ["decoded", "layer.weight"]
    assert torch.equal(loaded["layer.weight"].dequantize(), loaded["decoded"])


@pytest.mark.parametrize("swizzled", [False, True])
@pytest.mark.parametrize("shape", [(64, 160), (128, 128), (300, 288)])
def test_torchao(tmp_path, shape, swizzled):
    mx = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    saving = pytest.importorskip("torchao.prototype.safetensors.safetensors_support")
    values = spread(torch.randn(shape), 10).bfloat16()
    theirs = mx.MXTensor.to_mx(values, torch.float4_e2m1fn_x2, 32, is_swizzled_scales=swizzled)
    tensors, metadata = saving.flatten_tensor_state_dict({"layer.weight": theirs})
    save_file(tensors, tmp_path / "ao.safetensors", metadata)
    weight = mxfp4.load(tmp_path / "ao.safetensors")["layer.weight"]
    assert torch.equal(weight.dequantize(), theirs.dequantize(torch.bfloat16))


def test_gpt_oss(tmp_path):
    theirs = pytest.importorskip("transformers.integrations.mxfp4")
    blocks = torch.randint(256, (2, 6, 3, 16), dtype=torch.uint8)
    scales = torch.randint(110, 140, (2, 6, 3), dtype=torch.uint8)
    name = "model.layers.0.mlp.experts.gate_up_proj"
    save_file({f"{name}_blocks": blocks, f"{name}_scales": scales}, tmp_path / "oss.safetensors")
    decoded = theirs.convert_moe_packed_tensors(blocks, scales)  # as [E, K, N]
    assert torch.equal(mxfp4.load(tmp_path)[name].dequantize(), decoded.mT)


def test_deepseek_scales_are_reinterpreted_and_not_cast(tmp_path):
    weight = mxfp4.quantize(spread(torch.randn(8, 96), 20))
    tensors = {
        "experts.0.w1.weight": weight.codes.view(torch.int8),
        "experts.0.w1.scale": weight.scales.view(torch.float8_e8m0fnu),
        # Its other layers are FP8, with scales of the same name.
        "attn.wq.weight": torch.ones(8, 128).to(torch.float8_e4m3fn),
        "attn.wq.scale": torch.ones(1, 1).to(torch.float8_e8m0fnu),
    }
    save_file(tensors, tmp_path / "model.safetensors")
    assert_same_weights(weights_in(tmp_path), {"experts.0.w1.weight": weight})
    assert mxfp4.load(tmp_path)["attn.wq.weight"].dtype == torch.float8_e4m3fn


@pytest.mark.parametrize("kind", ["MXFP4", "F32", "F16", "BF16", "Q8_0"])
@pytest.mark.parametrize("shape", [(64,), (5, 96), (2, 3, 64)])
def test_gguf(tmp_path, kind, shape):
    gguf = pytest.importorskip("gguf")
    tensors = {"a": (spread(torch.randn(shape), 8), kind), "b": (torch.randn(2, 32), "MXFP4")}
    file = write_gguf(tmp_path / "model.gguf", tensors)
    stored, loaded = gguf.GGUFReader(file).tensors[0], mxfp4.load(file)["a"]
    assert isinstance(loaded, mxfp4.MXFP4Tensor) == (kind == "MXFP4")
    values = values_of(loaded) if kind == "MXFP4" else loaded.double()
    assert values.tolist() == gguf.dequantize(stored.data, stored.tensor_type).tolist()


def test_each_element_of_a_gguf_block_keeps_its_place(tmp_path):
    file = write_gguf(tmp_path / "model.gguf", {"w": (torch.eye(32), "MXFP4")})
    assert torch.equal(mxfp4.load(file)["w"].dequantize(torch.float32), torch.eye(32))


@pytest.mark.parametrize("dtype", ["float64", "int8", "int16", "int32", "int64"])
def test_gguf_types_that_are_not_quantised(tmp_path, dtype):
    values = torch.arange(-6, 6).view(3, 4).to(getattr(torch, dtype))
    file = write_gguf(tmp_path / "m.gguf", {}, lambda w: w.add_tensor("t", values.numpy()))
    torch.testing.assert_close(mxfp4.load(file)["t"], values, rtol=0, atol=0)


def test_a_gguf_file_with_a_vocabulary_and_an_alignment_of_its_own(tmp_path):
    def add_fields(writer):
        writer.add_custom_alignment(4096)
        writer.add_token_list([f"token {number}" for number in range(20_000)])
        writer.add_token_types([1] * 20_000)

    file = write_gguf(tmp_path / "m.gguf", {"w": (torch.eye(32), "MXFP4")}, add_fields)
    assert torch.equal(mxfp4.load(file)["w"].dequantize(torch.float32), torch.eye(32))


def test_a_gguf_checkpoint_outlives_its_file_and_can_be_pickled(tmp_path):
    tensors = {"w": (torch.eye(32), "MXFP4"), "f": (torch.eye(32), "F32")}
    loaded = mxfp4.load(file := write_gguf(tmp_path / "model.gguf", tensors))
    file.unlink()
    for each in loaded, pickle.loads(pickle.dumps(loaded)):
        assert torch.equal(each["w"].dequantize(torch.float32), torch.eye(32))
        assert torch.equal(each["f"], torch.eye(32))


def test_a_split_gguf_opens_from_any_part(tmp_path):
    parts = [
        write_gguf(tmp_path / f"m-0000{n}-of-00002.gguf", {f"w{n}": (torch.eye(32), "MXFP4")})
        for n in (1, 2)
    ]
    assert [sorted(mxfp4.load(part)) for part in parts] == [["w1", "w2"]] * 2


@pytest.mark.parametrize("producer", PRODUCERS)
def test_shards_may_part_codes_from_scales(tmp_path, producer):
    folder = copy_of(producer, tmp_path)
    shard(folder)
    assert_same_weights(weights_in(folder), weights_in(CHECKPOINTS / producer))


def test_a_folder_of_links_opens_as_in_the_hub_cache(tmp_path):
    blobs, snapshot = copy_of("quark", tmp_path), tmp_path / "snapshot"
    shard(blobs)
    snapshot.mkdir()
    for file in blobs.iterdir():
        (snapshot / file.name).symlink_to(file)
    assert_same_weights(weights_in(snapshot), weights_in(CHECKPOINTS / "quark"))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_windows_text_and_awkward_paths(tmp_path, encoding):
    folder = copy_of("quark", tmp_path / "mes modèles [1]")
    shard(folder)
    for file in folder.glob("*.json"):
        file.write_text(file.read_text(), encoding, newline="\r\n")
    assert_same_weights(weights_in(str(folder)), weights_in(CHECKPOINTS / "quark"))


def test_tensors_are_read_when_asked_for_and_own_their_memory(tmp_path):
    file, ones = tmp_path / "model.safetensors", torch.ones(4, dtype=torch.uint8)
    save_file({"t": ones}, file)
    loaded = mxfp4.load(file)
    before = loaded["t"]
    with file.open("r+b") as stream:
        stream.seek(-1, os.SEEK_END)
        stream.write(b"\7")
    assert (before.tolist(), loaded["t"].tolist()) == ([1, 1, 1, 1], [1, 1, 1, 7])
    assert "t" in loaded
    assert loaded.get("u") is None


def test_a_pickle_holds_the_tensors_and_names_no_private_module():
    loaded = mxfp4.load(CHECKPOINTS / "quark")
    pickled = pickle.dumps(loaded)
    assert b"_checkpoints" not in pickled
    assert torch.equal(pickle.loads(pickled)[f"{UP}.weight"].codes, loaded[f"{UP}.weight"].codes)


def test_tensors_outrank_the_exclude_list(tmp_path):
    folder, values = copy_of("quark", tmp_path), torch.randn(160, 64).bfloat16()
    with edited_tensors(folder) as tensors:
        tensors[f"{UP}.weight"] = values
        del tensors[f"{UP}.weight_scale"]
    assert torch.equal(mxfp4.load(folder)[f"{UP}.weight"], values)


@pytest.mark.parametrize("rotation", [None, "hadamard32"])
def test_a_saved_layer_keeps_its_rotation_with_no_config(device, tmp_path, rotation):
    layer = mxfp4.nn.Linear.from_float(torch.nn.Linear(96, 40, device=device), rotation=rotation)
    save_file(layer.state_dict(), tmp_path / "layer.safetensors")
    loaded, x = mxfp4.load(tmp_path / "layer.safetensors"), torch.randn(3, 96, device=device)
    assert sorted(loaded) == ["bias", "weight"]
    weight, bias = loaded["weight"].to(device), loaded["bias"].to(device)
    assert torch.equal(mxfp4.linear(x, mxfp4.pack(weight), bias), layer(x))
