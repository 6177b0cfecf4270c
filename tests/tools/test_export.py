"""GPU MODE's own checker of submissions finds nothing in an exported file."""

import json
import subprocess
import sys

import pytest

from mxfp4._tools.export import TARGETS, submission
from tests.support import RANKED_SHAPES, TEST_SHAPES


def verdict(text):
    pytest.importorskip("kernelguard")
    command = [sys.executable, "-m", "kernelguard", "--api-mode"]
    return json.loads(subprocess.check_output(command, input=text, encoding="utf-8"))


@pytest.mark.parametrize("target", TARGETS)
def test_the_sites_checker_calls_it_valid(target):
    text = submission(target, [*RANKED_SHAPES, *TEST_SHAPES])
    assert (verdict(text)["classification"], verdict(text)["matched_patterns"]) == ("valid", [])
    assert verdict(text + "exec(compile(b''.decode(), '', 'exec'))")["classification"] != "valid"
