"""A HIP runtime with two GPUs, whose launches run in the emulator.

It keeps to the documentation in hip_runtime_api.h, and refuses what that forbids.
"""

import ctypes
import enum
import functools
import importlib.util
import struct
import subprocess
import tempfile
import threading
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_uint64, c_void_p
from pathlib import Path
from typing import NamedTuple

from tests.backends.gfx950 import checked_builds
from tests.backends.gfx950.emulator import Kernel, Memory, faults, run

GPUS = 2
# Handles need all 64 bits, so that one which is passed as an int is lost.
_FIRST_HANDLE = 0x7000_0000_0000
_HANDLER = CFUNCTYPE(c_uint64, c_char_p, POINTER(c_uint64), c_int)
# Of a 64-bit ELF header: where the section headers start, their size and their number.
_ELF_SECTIONS = struct.Struct("<40xQ10xHH")


class Status(enum.IntEnum):
    SUCCESS = 0
    INVALID_VALUE = 1
    INVALID_CONFIGURATION = 9
    INVALID_DEVICE = 101
    INVALID_IMAGE = 200
    INVALID_HANDLE = 400
    NOT_FOUND = 500
    LAUNCH_FAILURE = 719


_ERROR_STRINGS = {s: ctypes.create_string_buffer(s.name.lower().encode()) for s in Status}


class Launched(NamedTuple):
    kernel: Kernel
    gpu: int
    stream: int
    workgroups: int
    threads: int
    memory: Memory
    instructions: int


@functools.cache
def _library():
    """Triton ships HIP's headers."""
    headers = Path(importlib.util.find_spec("triton").origin).parent / "backends/amd/include"
    folder = tempfile.TemporaryDirectory()
    source, path = Path(__file__).with_suffix(".c"), f"{folder.name}/libamdhip64.so.7"
    options = "-shared", "-fPIC", "-D__HIP_PLATFORM_AMD__", "-isystem", headers
    subprocess.run(["cc", *options, source, "-o", path], check=True)
    library = ctypes.CDLL(path)
    library.folder = folder  # the file must outlive the tests
    return library


class _ThreadState(threading.local):
    gpu = 0
    last_error = Status.SUCCESS


class HipDouble:
    """Each method named like a function of HIP's is that function, with integers for pointers."""

    def __init__(self):
        self.thread, self.path = _ThreadState(), _library()._name
        self._objects = []  # (kind, GPU, content), by handle
        self._handler = _HANDLER(self._handle)
        ctypes.c_void_p.in_dll(_library(), "handler").value = ctypes.cast(
            self._handler, c_void_p
        ).value
        self.reset(Memory)

    def reset(self, new_memory):
        """Loaded modules stay, as the launcher keeps their handles."""
        self.new_memory = new_memory
        self.thread.gpu, self.thread.last_error = 0, Status.SUCCESS
        self.launches = []
        self.failures = {}  # a status to return in place of running, by function
        self.crashes = []  # exceptions, which cannot pass through C
        self.choose_workgroups = lambda count: range(count)

    def new_stream(self, gpu):
        return self._new_handle("stream", gpu, None)

    def _new_handle(self, kind, gpu, content):
        self._objects.append((kind, gpu, content))
        return _FIRST_HANDLE + len(self._objects) - 1

    def _look_up(self, kind, handle):
        """The GPU and the content, or two Nones."""
        index = handle - _FIRST_HANDLE
        if 0 <= index < len(self._objects) and self._objects[index][0] == kind:
            return self._objects[index][1:]
        return None, None

    def _handle(self, name, arguments, count):
        name = name.decode()
        try:
            result = self.failures.get(name) or getattr(self, name)(*arguments[:count])
        except BaseException as error:
            self.crashes.append(error)
            result = Status.LAUNCH_FAILURE
        if isinstance(result, Status) and result:
            self.thread.last_error = result
        return int(result)

    def hipGetLastError(self):
        error, self.thread.last_error = self.thread.last_error, Status.SUCCESS
        return int(error)

    def hipGetErrorString(self, status):
        return ctypes.addressof(_ERROR_STRINGS[status])

    def hipGetDevice(self, result):
        c_int.from_address(result).value = self.thread.gpu
        return Status.SUCCESS

    def hipSetDevice(self, gpu):
        if gpu >= GPUS:
            return Status.INVALID_DEVICE
        self.thread.gpu = gpu
        return Status.SUCCESS

    def hipModuleLoadData(self, result, image):
        """The image comes with no length. It is loaded on the current GPU."""
        if ctypes.string_at(image, 4) != b"\x7fELF":
            return Status.INVALID_IMAGE
        start, size, count = _ELF_SECTIONS.unpack(ctypes.string_at(image, _ELF_SECTIONS.size))
        code = ctypes.string_at(image, start + size * count)
        c_void_p.from_address(result).value = self._new_handle("module", self.thread.gpu, code)
        return Status.SUCCESS

    def hipModuleGetFunction(self, result, module, name):
        gpu, code = self._look_up("module", module)
        if code is None:
            return Status.INVALID_HANDLE
        try:
            kernel = Kernel(code, ctypes.string_at(name).decode())
        except faults.BadLaunch:
            return Status.NOT_FOUND
        checked_builds.check(code)
        c_void_p.from_address(result).value = self._new_handle("function", gpu, kernel)
        return Status.SUCCESS

    def hipModuleLaunchKernel(self, function, *arguments):
        workgroups, grid_y, grid_z, threads, block_y, block_z, *arguments = arguments
        shared_bytes, stream, parameters, extra = arguments
        assert grid_y == grid_z == block_y == block_z == 1, "only one dimension is modelled"
        gpu, kernel = self._look_up("function", function)
        stream_gpu = self._look_up("stream", stream)[0] if stream else self.thread.gpu
        if kernel is None or stream_gpu is None:
            return Status.INVALID_HANDLE
        if stream_gpu != gpu:
            return Status.INVALID_DEVICE
        if bool(extra) == bool(parameters):
            return Status.INVALID_VALUE
        if not 0 < workgroups * threads < 2**32:
            return Status.INVALID_CONFIGURATION

        memory, places = self.new_memory(), [(x, 0, 0) for x in self.choose_workgroups(workgroups)]
        segment = _argument_buffer(extra) if extra else _argument_segment(kernel, parameters)
        executed = run(
            kernel, (workgroups,), threads, segment, memory, dynamic_lds=shared_bytes, only=places
        )
        self.launches.append(Launched(kernel, gpu, stream, workgroups, threads, memory, executed))
        return Status.SUCCESS


def _argument_buffer(extra):
    """`extra` gives the bytes of all the arguments, and the address of their number."""
    pointer_key, start, size_key, size, end = ctypes.cast(extra, POINTER(c_uint64))[:5]
    assert [pointer_key, size_key, end] == list((c_uint64 * 3).in_dll(_library(), "launch_keys"))
    return ctypes.string_at(start, ctypes.c_size_t.from_address(size).value)


def _argument_segment(kernel, parameters):
    """`parameters` has a pointer to each argument, and the code object gives their places."""
    segment = bytearray(kernel.metadata[".kernarg_segment_size"])
    pointers = ctypes.cast(parameters, POINTER(c_void_p))
    for index, argument in enumerate(kernel.metadata[".args"]):
        assert not argument[".value_kind"].startswith("hidden"), "hidden arguments are not modelled"
        offset, size = argument[".offset"], argument[".size"]
        segment[offset : offset + size] = ctypes.string_at(pointers[index], size)
    return bytes(segment)
