"""The producers' checkpoints, and ways to make variants of them."""

import json
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

CHECKPOINTS = Path(__file__).parent.parent / "data" / "checkpoints"
PRODUCERS = ["quark", "compressed-tensors"]
INDEX = "model.safetensors.index.json"
UP = "model.layers.0.mlp.up_proj"
DOWN = "model.layers.0.mlp.down_proj"


def copy_of(name, parent):
    return shutil.copytree(CHECKPOINTS / name, parent / name, copy_function=shutil.copyfile)


def tensors_in(folder):
    files = sorted(folder.glob("*.safetensors"))
    return {name: t.clone() for file in files for name, t in load_file(file).items()}


@contextmanager
def edited_json(file):
    document = json.loads(file.read_text())
    yield document
    file.write_text(json.dumps(document))


@contextmanager
def edited_quantization(folder):
    with edited_json(folder / "config.json") as config:
        yield config["quantization_config"]


@contextmanager
def edited_tensors(folder):
    tensors = tensors_in(folder)
    yield tensors
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def shard(folder, count=3):
    """Deals the tensors out like cards, so that codes and scales land in different files."""
    tensors, weight_map = tensors_in(folder), {}
    (folder / "model.safetensors").unlink()
    files = [folder / f"model-{n + 1:05}-of-{count:05}.safetensors" for n in range(count)]
    for number, file in enumerate(files):
        names = sorted(tensors)[number::count]
        save_file({name: tensors[name] for name in names}, file, {"format": "pt"})
        weight_map |= dict.fromkeys(names, file.name)
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    return files


def write_gguf(file, tensors, add_fields=lambda writer: writer.add_token_list(["a", "b"])):
    """`tensors` maps each name to float32 values and the name of the type to store them in."""
    gguf = pytest.importorskip("gguf")
    writer = gguf.GGUFWriter(file, "llama")
    add_fields(writer)
    for name, (values, kind) in tensors.items():
        kind = gguf.GGMLQuantizationType[kind]
        writer.add_tensor(name, gguf.quantize(values.numpy(), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return file
