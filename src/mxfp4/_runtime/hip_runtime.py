"""Loads and launches code objects through the HIP runtime that torch has loaded."""

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterable, Iterator
from ctypes import addressof, byref, c_char_p, c_int, c_size_t, c_void_p

from mxfp4._core.errors import BuildError
from mxfp4._runtime.program import Launch
from mxfp4._runtime.torch_libraries import library_torch_calls

# HIP counts a launch's threads in 32 bits.
MOST_LAUNCH_THREADS = 2**32 - 1
# HIP_LAUNCH_PARAM_BUFFER_POINTER, _BUFFER_SIZE and _END.
_BUFFER_POINTER, _BUFFER_SIZE, _END = 1, 2, 3


@functools.cache
def _hip() -> ctypes.CDLL:
    # A process may hold several copies, and one's handles mean nothing to another.
    library = library_torch_calls("hipModuleLaunchKernel")
    if library is None:
        raise BuildError("torch has not loaded the HIP runtime; install a ROCm build of torch")
    library.hipGetErrorString.restype = c_char_p
    return library


def _check(status: int, action: str, error: type[RuntimeError] = RuntimeError) -> None:
    if status:
        text = _hip().hipGetErrorString(status).decode()
        _hip().hipGetLastError()  # clears it, or torch would blame its own next launch
        raise error(f"HIP could not {action}: {text} (error {status})")


def _current_device() -> int:
    index = c_int()
    _check(_hip().hipGetDevice(byref(index)), "name the current device")
    return index.value


@contextlib.contextmanager
def _made_current(device_index: int, error: type[RuntimeError] = RuntimeError) -> Iterator[None]:
    previous = _current_device()
    _check(_hip().hipSetDevice(device_index), f"select device {device_index}", error)
    try:
        yield
    finally:
        _hip().hipSetDevice(previous)


class Function:
    """A kernel loaded on one device. It stays loaded, since a captured graph may refer to it."""

    def __init__(self, code_object: bytes, name: str, device_index: int) -> None:
        # HIP does not promise to have copied the image.
        self._code_object, self.name, self.handle = code_object, name, c_void_p()
        module, action = c_void_p(), f"load {name}"
        with _made_current(device_index, BuildError):
            _check(_hip().hipModuleLoadData(byref(module), code_object), action, BuildError)
            status = _hip().hipModuleGetFunction(byref(self.handle), module, name.encode())
            _check(status, action, BuildError)


def launcher(
    device_index: int, launches: Iterable[tuple[Function, Launch]]
) -> Callable[[bytes, int], None]:
    """A function of (argument, queue) that makes the launches in turn. Any thread may call it.

    `argument` holds all of a kernel's parameters, and the grid is of one dimension.
    `queue` is torch's raw handle, with 0 for the default one.
    """
    launch_kernel = _hip().hipModuleLaunchKernel
    shapes = [(function, launch.grid[0], launch.threads) for function, launch in launches]

    def launch_all(argument: bytes, queue: int) -> None:
        # Handle 0 belongs to whichever device is current.
        if _current_device() != device_index:
            with _made_current(device_index):
                return launch_all(argument, queue)
        size, handle = c_size_t(len(argument)), c_void_p(queue)
        start = ctypes.cast(c_char_p(argument), c_void_p)
        extra = (c_void_p * 5)(_BUFFER_POINTER, start, _BUFFER_SIZE, addressof(size), _END)
        for function, workgroups, threads in shapes:
            if status := launch_kernel(
                function.handle, workgroups, 1, 1, threads, 1, 1, 0, handle, None, extra
            ):
                _check(status, f"launch {function.name}")

    return launch_all
