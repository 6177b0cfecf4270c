"""Times the calibration of a random model's blocks, and on a GPU reports the most memory used.

The model lies on the CPU, as one that is larger than the device would. Its vocabulary is small, so
that the blocks are all that counts. The exit status is 1 if calibration does not beat rounding to
nearest.
"""

import argparse
import copy
import time

import torch
import transformers

import mxfp4

# Hidden size, intermediate size, query heads, and key and value heads.
SHAPES = {"llama-3-8b": (4096, 14336, 32, 8), "tiny": (64, 128, 2, 1)}
# The last block is spared a pass, so one alone would be too fast.
BLOCKS, VOCABULARY, WINDOW = 2, 32, 512


@torch.no_grad()
def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=list(SHAPES), default="llama-3-8b")
    parser.add_argument("--windows", type=int, default=256, help=f"of {WINDOW} tokens")
    parser.add_argument("--activations", choices=["mxfp4", "fp8", "unquantized"], default="mxfp4")
    options = parser.parse_args(arguments)

    torch.manual_seed(0)
    hidden, intermediate, heads, shared_heads = SHAPES[options.shape]
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=hidden,
        intermediate_size=intermediate,
        num_hidden_layers=BLOCKS,
        num_attention_heads=heads,
        num_key_value_heads=shared_heads,
    )
    original = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    windows = torch.randint(VOCABULARY, (options.windows + 1, WINDOW))
    plain, model = copy.deepcopy(original), copy.deepcopy(original)
    mode = {"activations": options.activations, "rotation": "hadamard32"}
    mxfp4.nn.quantize_model(plain, **mode)

    device = "cuda" if torch.cuda.is_available() else "cpu"
    start = time.perf_counter()
    report = mxfp4.nn.quantize_model(model, calibration=windows[1:], **mode)
    print(f"{report.tokens:,} tokens: {(time.perf_counter() - start) / BLOCKS:.1f} s a block")
    if device == "cuda":
        peak = torch.cuda.max_memory_allocated() / 1e9
        print(f"{peak:.1f} GB at most on {torch.cuda.get_device_name()}")

    held_out = windows[:1].to(device)
    expected, *others = (m.to(device)(held_out).logits.float() for m in (original, plain, model))
    before, after = ((each - expected).norm() / expected.norm() for each in others)
    print(f"Error in the logits: {before:.1%} rounded to nearest, {after:.1%} calibrated")
    if not after < 0.95 * before:  # calibration falls back on nearest, where that is better
        raise SystemExit("calibration did not beat rounding to nearest")


if __name__ == "__main__":
    main()
