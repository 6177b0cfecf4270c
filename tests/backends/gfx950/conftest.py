import contextlib
import importlib.util

import pytest
import torch

from mxfp4._backends.gfx950 import build
from tests.backends.installing import installed

# The disassembler is built for x86-64 Linux alone. Beside a real HIP runtime, the launcher could
# not tell it from its double.
if torch.version.hip or not importlib.util.find_spec("rocm"):
    collect_ignore_glob = ["test_*.py"]
else:
    from tests.backends.gfx950 import machine


@pytest.fixture
def hip():
    with machine.emulated_hip() as double:
        yield double


@pytest.fixture
def install(hip):
    """A function that installs an EmulatedGfx950 with the given options."""
    with contextlib.ExitStack() as stack:

        def install(stream=0, **options):
            backend = machine.EmulatedGfx950(**options)
            return stack.enter_context(installed(backend, stream))

        yield install


@pytest.fixture
def edit_kernels(monkeypatch):
    """A function that replaces some text in one of the kernels' files."""
    files = dict(build.sources())
    monkeypatch.setattr(build, "sources", lambda: files)
    monkeypatch.setattr(build, "function", build.function.__wrapped__)

    def edit(name, old, new):
        assert old in files[name]
        files[name] = files[name].replace(old, new)

    return edit
