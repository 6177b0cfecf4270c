"""Whole engines that route with our kernel, beside those that leave it to vLLM."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import pytest
import torch

from mxfp4._ops import route
from tests.backends.hopper.test_on_device import pytestmark  # noqa: F401
from tests.integrations.vllm.checkpoints import deepen
from tests.integrations.vllm.test_engine import LAYERS, compiled_engine_results, decoding_errors

# For each checkpoint: whether our kernel should get the residual. Qwen's runner has the gate.
KINDS = {"gpt-oss": True, "qwen": False}


def engine_results(folder, fuse):
    launches, launch = set(), route._launch

    def record(run, x, residual, norm, router, is_padding):
        if router and router.correction is None:  # which the first-use check has
            launches.add((len(x), residual is not None, bool(norm)))
        return launch(run, x, residual, norm, router, is_padding)

    with mock.patch.object(route, "_launch", record):
        return compiled_engine_results(folder, fuse) | {"launches": launches}


@pytest.fixture(scope="module")
def engines(checkpoint, tmp_path_factory):
    """By kind: the checkpoint, and a fused and an unfused engine's results. All start together."""
    parent, context = tmp_path_factory.mktemp("routed"), multiprocessing.get_context("spawn")
    folders = {kind: deepen(checkpoint.copy(kind, parent), LAYERS) for kind in KINDS}
    with ProcessPoolExecutor(2 * len(folders), context) as pool:
        yield {
            kind: (folder, *(pool.submit(engine_results, folder, f) for f in (True, False)))
            for kind, folder in folders.items()
        }


@pytest.mark.parametrize("kind", KINDS)
def test_each_captured_batch_takes_our_router_and_nothing_loads_while_serving(engines, kind):
    fused, unfused = (run.result() for run in engines[kind][1:])
    assert fused["launches"] >= {(tokens, KINDS[kind], True) for tokens in (1, 4, 16)}
    assert not unfused["launches"]
    assert fused["loads"] == 0


# In these two, a rounding can tip a token that is between two experts.
@pytest.mark.parametrize("kind", KINDS)
def test_nearly_every_token_agrees_layer_by_layer(engines, kind):
    fused, unfused = (map(torch.tensor, run.result()["inputs"]) for run in engines[kind][1:])
    for actual, expected in zip(fused, unfused, strict=True):
        errors = (actual - expected).norm(dim=1) / expected.norm(dim=1)
        assert (errors > 0.03).sum() <= 1 + len(errors) // 30


@pytest.mark.parametrize("kind", KINDS)
def test_nearly_every_new_token_is_as_likely_as_in_from_pretrained(engines, kind):
    folder, fused, _ = engines[kind]
    assert (decoding_errors(folder, fused.result()["sequences"]) > 0.1).sum() <= 2
