"""Times `mxfp4.warm_up` on a GPU, in one process with an empty cache and then in another."""

import argparse
import multiprocessing
import os
import tempfile
import time

import torch

import mxfp4

LLAMA_3_8B = (6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)
TOKENS = 8192


def warm_up(label: str) -> None:
    # Made by the reference, so that no kernel of ours is built or loaded before the clock starts.
    weights = [
        mxfp4.pack(mxfp4.quantize(torch.randn(shape, device="cuda"), backend="reference"))
        for shape in LLAMA_3_8B
    ]
    torch.cuda.synchronize()
    start = time.perf_counter()
    mxfp4.warm_up(weights, TOKENS)
    print(f"With {label} cache: {time.perf_counter() - start:.2f} s on {os.cpu_count()} cores")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("there is no GPU")
    with tempfile.TemporaryDirectory() as os.environ["MXFP4_CACHE_DIR"]:
        for label in "an empty", "a full":
            process = multiprocessing.get_context("spawn").Process(target=warm_up, args=(label,))
            process.start()
            process.join()
            if process.exitcode:
                raise SystemExit(process.exitcode)


if __name__ == "__main__":
    main()
