"""Wrote this folder, with mxfp4 0.1.0 on the path. A later version must not write it again."""

import functools
import tempfile
from pathlib import Path

import gguf
import torch
import torch.distributed as dist
import transformers
from mxfp4._cli import main
from safetensors.torch import save_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import parallelize_module

import mxfp4

HERE = Path(__file__).parent
TOKENS = torch.arange(8)[None]
ROTATED = {"activations": "unquantized", "rule": "rceil", "rotation": "hadamard32"}

torch.manual_seed(0)
torch.set_grad_enabled(False)
x = torch.randn(3, 64)
answers = {"x": x}


def mlp(**options):
    model = torch.nn.Sequential(torch.nn.Linear(64, 32), torch.nn.ReLU(), torch.nn.Linear(32, 8))
    return model, mxfp4.nn.quantize_model(model, **options)


for name, options in ("plain", {}), ("rotated", ROTATED):
    model, report = mlp(**options)
    answers[f"mlp-{name}"] = model(x)
    torch.save(model, HERE / f"module-{name}.pt")
    torch.save(model.state_dict(), HERE / f"state-{name}.pt")
    program = torch.export.export(model, (x,), dynamic_shapes=[{0: torch.export.Dim("m")}])
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it holds this machine's paths
    torch.export.save(program, HERE / f"program-{name}.pt2")

dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
styles = {"0": mxfp4.nn.ColwiseParallel(), "2": mxfp4.nn.RowwiseParallel()}
parallelize_module(model, init_device_mesh("cpu", (1,)), styles)
answers["shards"] = model(x)
torch.save(model, HERE / "shards.pt")

with tempfile.TemporaryDirectory() as temporary:
    writer = gguf.GGUFWriter(f"{temporary}/x.gguf", "llama")
    kind = gguf.GGMLQuantizationType.MXFP4
    writer.add_tensor("packed", gguf.quantize(x.numpy(), kind), raw_dtype=kind)
    writer.add_tensor("floats", x.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    tensors = mxfp4.load(f"{temporary}/x.gguf")
    answers["gguf"] = tensors["packed"].dequantize()
    weight = mxfp4.pack(mxfp4.quantize(x))
    answers["product"] = mxfp4.linear(x, weight)
    objects = {
        "report": report,
        "styles": styles,
        "config": mxfp4.nn.TransformersConfig(**ROTATED),
        "functions": [mxfp4.quantize, mxfp4.pack, mxfp4.load, mxfp4.nn.quantize_model],
        "product": functools.partial(mxfp4.linear, weight=weight),
        "gguf": tensors,
    }
    torch.save(objects, HERE / "objects.pt")

    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 1}
    config = transformers.LlamaConfig(vocab_size=16, num_hidden_layers=1, **sizes)
    auto = transformers.AutoModelForCausalLM
    original = auto.from_config(config, dtype=torch.float32)
    for name, shard_size, flags in ("plain", "1MB", []), ("rotated", "20kB", ["--rotation"]):
        original.save_pretrained(f"{temporary}/{name}", max_shard_size=shard_size)
        main(["convert", f"{temporary}/{name}", str(HERE / f"converted-{name}"), *flags])
        answers[f"converted-{name}"] = mxfp4.from_pretrained(HERE / f"converted-{name}")(TOKENS)[0]

    load = functools.partial(auto.from_pretrained, f"{temporary}/plain", use_kernels=False)
    models = {
        "quantize_model": load(),
        "from_pretrained": mxfp4.from_pretrained(HERE / "converted-rotated"),
        "TransformersConfig": load(quantization_config=mxfp4.nn.TransformersConfig()),
    }
    mxfp4.nn.quantize_model(models["quantize_model"], activations="unquantized")
    for model in models.values():
        for module in model.modules():
            if isinstance(module, transformers.PreTrainedModel):
                module.name_or_path = module.config.name_or_path = ""
    torch.save(models, HERE / "transformers-models.pt")
    answers |= {name: model(TOKENS)[0] for name, model in models.items()}

save_file(answers, HERE / "answers.safetensors")
