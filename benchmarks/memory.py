"""Reports the peak memory of `mxfp4 convert` and `mxfp4.from_pretrained`, on Linux.

Unless one is named, the models are random Llamas with one layer in each shard, so more layers make
a larger model from shards of the same size. Each figure is the peak resident memory of a fresh
process, less its peak after it has handled a tiny model, which pays for imports and kernels.
"""

import argparse
import contextlib
import io
import multiprocessing
import re
import tempfile
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

import mxfp4
from mxfp4._integrations.transformers.source.hub import locate
from mxfp4._tools.cli import main as command


def write_model(folder: Path, layers: int, hidden: int) -> None:
    config = transformers.LlamaConfig(
        vocab_size=hidden,
        hidden_size=hidden,
        intermediate_size=4 * hidden,
        num_hidden_layers=layers,
        num_attention_heads=hidden // 32,
        dtype=torch.bfloat16,
    )
    config.save_pretrained(folder)
    with torch.device("meta"):
        state = transformers.LlamaForCausalLM(config).state_dict()
    shards = defaultdict(dict)
    for name, tensor in state.items():
        shards["-".join(re.findall(r"\d+", name)) or "ends"][name] = tensor.shape
    for shard, shapes in shards.items():
        tensors = {name: torch.randn(shape).bfloat16() for name, shape in shapes.items()}
        save_file(tensors, folder / f"{shard}.safetensors")


def converted(folder: Path) -> Path:
    return folder.with_suffix(".mxfp4")


def convert(folder: Path) -> None:
    with (
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()) as log,
    ):
        status = command(["convert", str(folder), str(converted(folder)), "--overwrite"])
    if status:
        raise RuntimeError(log.getvalue())


def load(folder: Path) -> None:
    transformers.logging.disable_progress_bar()
    mxfp4.from_pretrained(converted(folder))


def peak_bytes() -> int:
    # getrusage would report the parent's peak if that were higher.
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def growth(action: Callable[[Path], None], tiny: Path, model: Path) -> int:
    action(tiny)
    before = peak_bytes()
    action(model)
    return peak_bytes() - before


def growth_in_a_fresh_process(action: Callable[[Path], None], tiny: Path, model: Path) -> int:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(growth, action, tiny, model).result()


def shard_sizes(folder: Path) -> list[int]:
    return [file.stat().st_size for file in folder.glob("*.safetensors")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, nargs="+", default=[2, 8, 32])
    parser.add_argument("--hidden", type=int, default=2048, help="a multiple of 32")
    parser.add_argument("--model", help="a folder or a name on the Hub, in place of the Llamas")
    options = parser.parse_args()

    print("All in MB.\n\n| Model in bf16 | Largest shard | In MXFP4 | convert | from_pretrained |")
    print("|---|---|---|---|---|")
    for layers in [0] if options.model else options.layers:
        with tempfile.TemporaryDirectory() as scratch:
            tiny, model = Path(scratch, "tiny"), Path(scratch, "model")
            write_model(tiny, 1, 32)
            if options.model:
                model.symlink_to(locate(options.model).resolve())
            else:
                write_model(model, layers, options.hidden)
            peaks = [growth_in_a_fresh_process(action, tiny, model) for action in (convert, load)]
            sizes = shard_sizes(model)
            row = sum(sizes), max(sizes), sum(shard_sizes(converted(model))), *peaks
        print("|", " | ".join(f"{size / 1e6:.0f}" for size in row), "|", flush=True)


if __name__ == "__main__":
    main()
