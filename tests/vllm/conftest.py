"""These tests need vLLM, which has an environment of its own: run scripts/test-vllm."""

import importlib.metadata
import os

import pytest
import torch


def _topk_softmax(weights, ids, unused, logits, renormalize=False, *more, **options):
    weights[:], ids[:] = logits.float().softmax(1).topk(ids.shape[1])
    if renormalize:
        weights /= weights.sum(1, keepdim=True)


def _pose_as_a_cpu_build():
    """The wheel's kernels need a GPU, but building and loading a model takes only its Python."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # or vLLM turns Triton off, and then insists on it
    from vllm import platforms
    from vllm.platforms.cpu import CpuPlatform

    platforms.current_platform = CpuPlatform()
    for name in "silu_and_mul", "silu_and_mul_with_clamp", "gelu_and_mul", "gelu_tanh_and_mul":
        setattr(torch.ops._C, name, None)  # vLLM 0.26 looks these up as it builds a layer
    from vllm import _custom_ops

    _custom_ops.topk_softmax = _topk_softmax


try:
    importlib.metadata.version("vllm")
except importlib.metadata.PackageNotFoundError:
    collect_ignore_glob = ["test_*.py"]
else:
    os.environ |= {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_HOST_IP": "127.0.0.1"}
    if not torch.cuda.is_available():
        _pose_as_a_cpu_build()


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """Gives the folder of a kind of checkpoint. Copy it before changing it."""
    from tests.vllm.checkpoints import Store

    return Store(tmp_path_factory.mktemp("checkpoints"))
