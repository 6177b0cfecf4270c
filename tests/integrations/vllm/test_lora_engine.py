"""Whole engines with captured graphs, serving two adapters on experts and the base model."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import pytest
import torch

from mxfp4._runtime import cuda_driver
from tests.integrations.vllm.adapters import Reference
from tests.integrations.vllm.ranks import ENGINE
from tests.integrations.vllm.test_engine import (
    COMPILED,
    MEMORY,
    NEW_TOKENS,
    OURS,
    PROMPT,
    decoded,
    pytestmark,  # noqa: F401
)

# With so many slots, vLLM sorts no picks for one token.
LORA = {"enable_lora": True, "max_loras": 4, "max_lora_rank": 8}
# The checkpoint, whether its adapters are stacked, their dense layers, and the most picks whose
# terms are not left to vLLM's kernels. With none, those kernels get a stream of their own.
CASES = {
    "gpt-oss": ("gpt-oss", True, (), 8),
    "two streams": ("gpt-oss", True, (), 0),
    "qwen": ("qwen-rotated", False, ("o_proj",), 512),
}
# Of each request's adapter. Each batch takes another graph, and the base alone is fused.
BATCHES = [1, 0, 2], [2], [0], [1]


def engine_results(folder, requests, has_dense, most_picks):
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    os.environ["VLLM_LORA_ENABLE_DUAL_STREAM"] = "0" if most_picks else "1"
    os.environ["VLLM_CACHE_ROOT"] = f"{requests[1].lora_path}-cache"
    import vllm

    from mxfp4._integrations.vllm import lora_mixture

    lora_mixture._MOST_UNSORTED_RANKS = most_picks * LORA["max_lora_rank"]
    targets = {"lora_target_modules": None if has_dense else ["experts"]}
    llm = vllm.LLM(str(folder), **ENGINE | MEMORY | COMPILED | OURS | LORA | targets)
    sequences = []
    with mock.patch.object(cuda_driver, "Function", wraps=cuda_driver.Function) as loads:
        for numbers in BATCHES:
            adapters = [requests.get(number) for number in numbers]
            found = decoded(llm, [PROMPT] * len(numbers), lora_request=adapters)
            sequences += zip(numbers, found, strict=True)
    return sequences, loads.call_count


@pytest.fixture(scope="module")
def engines(checkpoint, tmp_path_factory):
    """By case: PEFT's models, and an engine's results. All start together."""
    with ProcessPoolExecutor(len(CASES), multiprocessing.get_context("spawn")) as pool:
        runs = {}
        for name, (kind, is_stacked, dense, most_picks) in CASES.items():
            right = Reference(checkpoint(kind), tmp_path_factory.mktemp("lora"), is_stacked, dense)
            arguments = right.folder, right.requests(), bool(dense), most_picks
            runs[name] = right, pool.submit(engine_results, *arguments)
        yield runs


@pytest.mark.parametrize("case", CASES)
def test_each_request_decodes_as_peft_does_with_its_adapter(engines, case):
    right, run = engines[case]

    def errors(number, tokens, actual):
        new = torch.tensor(tokens[-NEW_TOKENS:])[:, None]
        expected = right.logits(number, tokens[:-1])[-NEW_TOKENS:].log_softmax(-1).gather(1, new)
        return (expected.flatten() - torch.tensor(actual)).abs()

    sequences, loads = run.result()
    own = torch.cat([errors(number, *found) for number, found in sequences])
    assert (own > 0.1).sum() <= 2  # a rounding can tip a token that is between two experts
    for number, found in sequences:
        others = (errors(other, *found).sum() for other in right.models if other != number)
        assert errors(number, *found).sum() < min(others)
    assert loads == 0
