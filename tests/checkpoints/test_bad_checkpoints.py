"""Each fault gets one error that names the file, and the tensor if there is one."""

import errno
import json
import os
import struct
import sys

import pytest
import torch
from safetensors.torch import save_file

import mxfp4
from mxfp4._tools.cli import main
from tests.checkpoints.samples import (
    INDEX,
    PRODUCERS,
    UP,
    copy_of,
    edited_json,
    edited_quantization,
    edited_tensors,
    shard,
    write_gguf,
)


@pytest.fixture
def refused(capsys):
    """Checks that `load` and `mxfp4 inspect` give the same one-line error, with these words."""

    def check(path, *words, kind=ValueError):
        with pytest.raises(kind) as caught:
            mxfp4.load(path)
        message = str(caught.value)
        assert [word for word in map(str, words) if word not in message] == [], message
        assert main(["inspect", str(path)]) == 1
        assert capsys.readouterr() == ("", f"mxfp4 inspect: error: {message}\n")
        assert "\n" not in message

    return check


@pytest.fixture
def folder(tmp_path):
    return copy_of("quark", tmp_path)


@pytest.fixture
def gguf_file(tmp_path):
    return write_gguf(tmp_path / "model.gguf", {"blk.0.up": (torch.randn(4, 64), "MXFP4")})


def zeros(*shape, dtype=torch.uint8):
    return torch.zeros(shape).to(dtype)


def write_header(file, header, data=b""):
    text = json.dumps(header).encode()
    file.write_bytes(struct.pack("<Q", len(text)) + text + data)


def test_a_path_that_is_no_checkpoint(refused, tmp_path):
    refused(tmp_path / "absent", "absent", kind=FileNotFoundError)
    refused(tmp_path, tmp_path, "no safetensors files")
    refused("~no such user", "~no such user", kind=FileNotFoundError)
    (tmp_path / "loop").symlink_to("loop")
    refused(tmp_path / "loop", "loop", os.strerror(errno.ELOOP), kind=OSError)


@pytest.mark.parametrize(
    ("name", "contents", "words"),
    [
        ("m.safetensors", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("m.safetensors", struct.pack("<Q", 1 << 60) + b"{}", "header too large"),
        ("m.safetensors", struct.pack("<Q", 4) + b"{{{{", "not a valid safetensors"),
        ("m.gguf", b"<html>", "does not start as a GGUF"),
        ("config.json", b"{}", "name its folder"),
    ],
)
def test_a_file_of_another_kind(refused, tmp_path, name, contents, words):
    (tmp_path / name).write_bytes(contents)
    refused(tmp_path / name, name, words)


@pytest.mark.parametrize("size", [0, 100, 60_000])
def test_a_truncated_file(refused, folder, size):
    os.truncate(folder / "model.safetensors", size)
    refused(folder, "model.safetensors", "not a valid safetensors file", "truncated")


def test_a_file_that_is_truncated_after_it_was_opened(folder):
    loaded = mxfp4.load(folder)
    os.truncate(folder / "model.safetensors", 3000)
    with pytest.raises(ValueError, match=rf"model\.safetensors: '{UP}\.weight' cannot be read"):
        loaded[f"{UP}.weight"]


@pytest.mark.parametrize("name", ["packed", "floats", "decoded"])
def test_a_gguf_file_that_is_truncated_after_it_was_opened(tmp_path, name):
    kinds = {"first": "F32", "packed": "MXFP4", "floats": "BF16", "decoded": "Q8_0"}
    ones = torch.ones(64, 256)
    file = write_gguf(tmp_path / "model.gguf", {key: (ones, kind) for key, kind in kinds.items()})
    loaded = mxfp4.load(file)
    os.truncate(file, ones.nbytes + 1000)
    with pytest.raises(ValueError, match=rf"model\.gguf: '{name}' cannot be read"):
        loaded[name]
    assert torch.equal(loaded["first"], ones)


@pytest.mark.parametrize("end", [4, 1 << 60])
def test_impossible_tensor_sizes(refused, tmp_path, end):
    file = tmp_path / "m.safetensors"
    tensor = {"dtype": "U8", "shape": [1 << 30, 1 << 30], "data_offsets": [0, end]}
    write_header(file, {"huge": tensor}, bytes(4))
    refused(file, file, "not a valid safetensors file")


@pytest.mark.parametrize("has_index", [True, False])
def test_a_missing_shard(refused, folder, has_index):
    missing = shard(folder)[1]
    missing.unlink()
    if not has_index:
        (folder / INDEX).unlink()
    refused(folder, missing, "is missing", "should hold 'model." if has_index else "needs it")


def test_a_tensor_that_is_not_in_its_shard(refused, folder):
    file = shard(folder)[0]
    with edited_json(folder / INDEX) as index:
        index["weight_map"]["ghost"] = file.name
    refused(folder, file, "'ghost'")


def test_a_tensor_in_two_shards(refused, tmp_path):
    for name in "a.safetensors", "b.safetensors":
        save_file({"twin": zeros(1)}, tmp_path / name)
    refused(tmp_path, "a.safetensors", "b.safetensors", "'twin' is stored twice")


@pytest.mark.parametrize("target", ["../{name}", "{path}", "..\\{name}", "quark/../../{name}"])
def test_an_index_cannot_point_outside_its_folder(refused, folder, target):
    outside = folder.parent / "outside.safetensors"
    save_file({"stranger": zeros(1)}, outside)
    shard(folder)
    with edited_json(folder / INDEX) as index:
        index["weight_map"]["stranger"] = target.format(name=outside.name, path=outside)
    refused(folder, INDEX, "'stranger'", "own folder")


@pytest.mark.parametrize("name", [INDEX, "config.json"])
@pytest.mark.parametrize(
    "text", ["", "[]", '{"a": ', "[" * 100_000, '{"weight_map": 1, "quantization_config": 1}'],
    ids=["empty", "list", "cut", "deep", "numbers"],
)  # fmt: skip
def test_broken_json(refused, folder, name, text):
    shard(folder)
    (folder / name).write_text(text)
    refused(folder, folder / name)


@pytest.mark.parametrize(("name", "limit"), [("config.json", 32_000_000), (INDEX, 100_000_000)])
def test_an_enormous_config_or_index(refused, folder, name, limit):
    shard(folder)
    os.truncate(folder / name, limit + 1)
    refused(folder, name, f"the limit is {limit}")


def test_an_enormous_value_is_not_quoted_whole(folder):
    with edited_quantization(folder) as config:
        config["algo_config"] = [{"name": "x" * 100_000}]
    with pytest.raises(ValueError, match=r"config\.json: .{100,700}$"):
        mxfp4.load(folder)


@pytest.mark.parametrize("exists", [False, True])
def test_terminal_escapes_in_a_shards_name_are_spelt_out(refused, folder, exists):
    name = "\x1b[2J\n\a.safetensors"
    shard(folder)
    with edited_json(folder / INDEX) as index:
        index["weight_map"]["ghost"] = name
    if exists:
        save_file({}, folder / name)
    refused(folder, r"\x1b[2J\n\x07.safetensors", "'ghost'")


@pytest.mark.parametrize("name", ["config.json", INDEX, "model-00001-of-00003.safetensors"])
@pytest.mark.parametrize("fault", [errno.ELOOP, errno.ENOENT])
def test_a_broken_link_is_not_taken_for_an_absent_file(refused, folder, name, fault):
    shard(folder)
    (folder / name).unlink()
    (folder / name).symlink_to(name if fault == errno.ELOOP else "gone")
    refused(folder, name, os.strerror(fault), kind=OSError)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_pipe_is_not_waited_on(refused, folder, name):
    (folder / name).unlink()
    os.mkfifo(folder / name)
    refused(folder, name, "not an ordinary file")


def test_a_pickle_is_refused(refused, tmp_path):
    file = tmp_path / "pytorch_model.bin"
    torch.save({"t": zeros(1)}, file)
    refused(file, file, "pickle")
    refused(tmp_path, file, "pickle")


@pytest.mark.parametrize("producer", PRODUCERS)
@pytest.mark.parametrize(
    ("scales", "words"),
    [
        (None, "is missing"),
        (zeros(160, 3), "needs scales of shape [160, 2]"),
        (zeros(2, 160), "needs scales of shape [160, 2]"),
        (zeros(160, 4, dtype=torch.float8_e4m3fn), "NVFP4"),
        (zeros(160, 4), "NVFP4"),
        (zeros(160, 2, dtype=torch.bfloat16), "not E8M0"),
    ],
)
def test_wrong_scales(refused, tmp_path, producer, scales, words):
    folder = copy_of(producer, tmp_path)
    with edited_tensors(folder) as tensors:
        del tensors[f"{UP}.weight_scale"]
        if scales is not None:
            tensors[f"{UP}.weight_scale"] = scales
    refused(folder, "model.safetensors", f"{UP}.weight_scale", words)


@pytest.mark.parametrize(
    ("tensors", "words"),
    [
        ({"weight_scale": zeros(4, 2)}, "has no codes"),
        ({"weight": zeros(4, 24), "weight_scale": zeros(4, 2)}, "whole blocks"),
        ({"qweight": zeros(4, 8, dtype=torch.int32), "scales": zeros(1, 64)}, "AWQ"),
        ({"weight": zeros(4, 32), "weight_scale_2": zeros(1)}, "NVFP4"),
        ({"weight_packed": zeros(4, 32), "weight_global_scale": zeros(1)}, "NVFP4"),
        ({"weight_packed": zeros(4, 8, dtype=torch.int32)}, "another format"),
        ({"weight": zeros(128, 1), "weight.absmax": zeros(4)}, "bitsandbytes"),
        ({"scales": zeros(4, 1), "biases": zeros(4, 1)}, "affine"),
        ({"_weight_qdata": zeros(4, 32), "_weight_scale": zeros(4, 2)}, "metadata"),
        ({"up_blocks": zeros(2, 4, 2, 16)}, "has no scales"),
    ],
)
def test_other_formats_and_lone_halves(refused, tmp_path, tensors, words):
    file = tmp_path / "m.safetensors"
    save_file({f"layer.{name}": tensor for name, tensor in tensors.items()}, file)
    refused(file, file, "'layer.", words)


@pytest.mark.parametrize("name", ["input_rotation", "hadamard32_input.weight"])
def test_an_unknown_rotation_matrix(refused, folder, name):
    with edited_tensors(folder) as tensors:
        tensors[f"{UP}.{name}"] = torch.eye(32)
    refused(folder, "model.safetensors", f"{UP}.{name}")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"type": "random-hadamard"}, "random-hadamard"),
        ({"head_dim": 128}, "head_dim = 128"),
        ({"randomize": True}, "randomize"),
        ({"permute": True}, "'permute'"),
        ({"apply": [{"targets": ["Linear"], "location": "input", "gain": 2}]}, "'gain'"),
        ({"apply": [{"targets": ["Linear"], "location": "k_cache"}]}, "k_cache"),
    ],
)
def test_an_unknown_transform(refused, tmp_path, change, words):
    folder = copy_of("compressed-tensors", tmp_path)
    uses = [{"targets": ["Linear"], "location": "input"}]
    with edited_quantization(folder) as config:
        transform = {"type": "hadamard", "head_dim": 32, "apply": uses} | change
        config["transform_config"] = {"config_groups": {"R4": transform}}
    refused(folder, "config.json", "'R4'", words)


@pytest.mark.parametrize("method", ["auto-round", "compressed-tensors", "quark"])
@pytest.mark.parametrize("key", ["rotation_config", "spinquant_config", "hadamard_group_size"])
def test_another_producers_rotation(refused, folder, method, key):
    with edited_quantization(folder) as config:
        config |= {"quant_method": method, key: None, "transformers_version": "5"}
    assert mxfp4.load(folder)[f"{UP}.weight"].rotation is None
    with edited_quantization(folder) as config:
        config[key] = {"block_size": 32}
    refused(folder, "config.json", repr(key))


def test_a_gguf_file_cut_anywhere(gguf_file):
    end = gguf_file.stat().st_size - 24  # what follows the tensor is padding
    for size in reversed(range(4, end)):
        os.truncate(gguf_file, size)
        words = r"'blk\.0\.up' ends" if size > end - 100 else "truncated"
        with pytest.raises(ValueError, match=rf"model\.gguf: .*{words}"):
            mxfp4.load(gguf_file)


@pytest.mark.parametrize(
    ("landmark", "offset", "words"),
    [
        (b"GGUF", 4, "limit is 4000000"),  # the number of tensors
        (b"GGUF", 12, "limit is 4000000"),  # of fields
        (b"GGUF", 20, "limit is 100000000"),  # a key's length
        (b"tokenizer.ggml.tokens", 8, "limit is 4000000"),  # an array's
        (b"blk.0.up", 4, "'blk.0.up' ends"),  # a tensor's
    ],
)
def test_impossible_gguf_sizes(refused, gguf_file, landmark, offset, words):
    contents = bytearray(gguf_file.read_bytes())
    struct.pack_into("<Q", contents, contents.index(landmark) + len(landmark) + offset, 1 << 60)
    gguf_file.write_bytes(contents)
    refused(gguf_file, gguf_file, words)


def test_an_impossible_gguf_alignment(refused, tmp_path):
    tensors = {"w": (torch.eye(32), "MXFP4")}
    file = write_gguf(tmp_path / "m.gguf", tensors, lambda w: w.add_uint32("general.alignment", 24))
    refused(file, file, "'general.alignment' must be a power of two")


def test_a_gguf_file_in_another_4_bit_format(refused, tmp_path):
    file = write_gguf(tmp_path / "model.gguf", {"blk.0.up": (torch.randn(4, 64), "Q4_0")})
    refused(file, file, "'blk.0.up'", "Q4_0")


def test_the_gguf_extra_is_named(refused, tmp_path, monkeypatch):
    (tmp_path / "model.gguf").write_bytes(b"GGUF")
    monkeypatch.setitem(sys.modules, "gguf", None)
    refused(tmp_path / "model.gguf", "mxfp4[gguf]", kind=ImportError)


def test_the_transformers_extra_is_named(folder, monkeypatch, capsys):
    for name in [
        name for name in sys.modules if name.startswith("mxfp4._integrations.transformers")
    ]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ImportError, match=r"mxfp4\[transformers\]"):
        mxfp4.from_pretrained(folder)
    assert main(["convert", str(folder), str(folder.parent / "out")]) == 1
    assert "mxfp4[transformers]" in capsys.readouterr().err
    assert main(["inspect", str(folder)]) == 0
