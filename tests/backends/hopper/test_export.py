"""The exported sm_90 file, in a process that cannot import the library."""

import subprocess
import sys

import pytest
import torch

import mxfp4
from mxfp4._tools.cli import main
from mxfp4.leaderboard import generate_input
from tests.backends.hopper.test_on_device import pytestmark as needs_hopper
from tests.support import TEST_SHAPES, answer, assert_right

WITHOUT_THE_LIBRARY = "import sys; sys.modules['mxfp4'] = None; import torch, submission as s\n"


@pytest.fixture
def run_beside_file(tmp_path):
    main(["export", "--target", "sm_90", "--out", str(tmp_path / "submission.py")])
    return lambda code: subprocess.run(
        [sys.executable, "-c", WITHOUT_THE_LIBRARY + code], cwd=tmp_path, check=True
    )


def test_its_kernels_compile(run_beside_file):
    run_beside_file(
        "for name, options, *_ in s.PLANS[256, 2880, 512][0]:\n"
        "    assert s.ExportedKernel(name, options).build()[1:4] == b'ELF'"
    )


@needs_hopper
def test_it_passes_the_test_shapes(run_beside_file, tmp_path):
    inputs = [generate_input(*shape, seed=1) for shape in TEST_SHAPES]
    torch.save(inputs, tmp_path / "inputs.pt")
    run_beside_file("torch.save([s.custom_kernel(d) for d in torch.load('inputs.pt')], 'out.pt')")
    for (a, b, *_), result in zip(inputs, torch.load(tmp_path / "out.pt"), strict=True):
        assert_right(result, answer(a, mxfp4.quantize(b)))
