"""Loads and launches cubins through the CUDA driver, in the context that torch uses."""

import contextlib
import ctypes
import functools
import struct
import threading
from collections.abc import Callable, Iterable, Iterator
from ctypes import byref, c_char_p, c_int, c_void_p
from typing import Any

from mxfp4._core.errors import BuildError
from mxfp4._runtime.program import Launch

# From cuda.h.
_DEVICE_ATTRIBUTE_CLOCK_RATE = 13
_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE = 36
_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH = 37
_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8
_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT = 9
_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION = 4
_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION = 6
# CUlaunchAttribute: an id, then a 64-byte union of which we use three words.
_LAUNCH_ATTRIBUTE = struct.Struct("=I4x3I52x")
# CUlaunchConfig: grid, block, shared bytes, stream, attributes and their number.
_LAUNCH_CONFIG = struct.Struct("=3I3II4xQQI4x")


@functools.cache
def _driver() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise BuildError(f"the CUDA driver could not be loaded: {error}") from None


def _check(status: int, action: str, error: type[RuntimeError] = RuntimeError) -> None:
    if status:
        text = c_char_p()
        _driver().cuGetErrorString(status, byref(text))
        raise error(f"CUDA could not {action}: {(text.value or b'').decode()} (error {status})")


@functools.cache
def _primary_context(device_index: int) -> int | None:
    device, context = c_int(), c_void_p()
    _check(_driver().cuDeviceGet(byref(device), device_index), "find the device", BuildError)
    _check(_driver().cuDevicePrimaryCtxRetain(byref(context), device), "open it", BuildError)
    return context.value


def memory_bytes_per_cycle(device_index: int) -> float:
    """The peak bandwidth over the SMs' clock, or 0 where the driver does not know it."""

    def attribute(name: int) -> int:
        value = c_int()
        _driver().cuDeviceGetAttribute(byref(value), name, device_index)
        return value.value

    transfers = 2 * attribute(_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE)
    bus_bytes = attribute(_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH) // 8
    cycles = attribute(_DEVICE_ATTRIBUTE_CLOCK_RATE)
    return cycles and transfers * bus_bytes / cycles


@contextlib.contextmanager
def _made_current(context: int | None) -> Iterator[None]:
    _check(_driver().cuCtxPushCurrent_v2(c_void_p(context)), "select the device")
    try:
        yield
    finally:
        _driver().cuCtxPopCurrent_v2(byref(c_void_p()))


class Function:
    """A kernel loaded on one device. It stays loaded, since a captured graph may refer to it."""

    def __init__(
        self, cubin: bytes, name: str, device_index: int, most_shared_bytes: int = 0
    ) -> None:
        self.name, self.context = name, _primary_context(device_index)
        driver, module, handle, action = _driver(), c_void_p(), c_void_p(), f"load {name}"
        attributes = {}
        if most_shared_bytes:
            attributes[_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES] = most_shared_bytes
            # An SM cannot change its split between L1 and shared memory while any block runs on it.
            attributes[_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT] = 100
        with _made_current(self.context):
            _check(driver.cuModuleLoadData(byref(module), cubin), action, BuildError)
            status = driver.cuModuleGetFunction(byref(handle), module, name.encode())
            _check(status, action, BuildError)
            for attribute, value in attributes.items():
                _check(driver.cuFuncSetAttribute(handle, attribute, value), action, BuildError)
        self.pointer = c_void_p.from_param(handle.value)  # the form that ctypes passes fastest


@functools.cache
def _attributes(cluster_blocks: int, is_dependent: bool) -> ctypes.Array[ctypes.c_char]:
    packed = b""
    if is_dependent:
        packed += _LAUNCH_ATTRIBUTE.pack(
            _LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, 1, 0, 0
        )
    if cluster_blocks > 1:
        packed += _LAUNCH_ATTRIBUTE.pack(_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, cluster_blocks, 1, 1)
    return ctypes.create_string_buffer(packed, len(packed))


def _config(launch: Launch, stream: int, is_dependent: bool) -> bytes:
    attributes = _attributes(launch.cluster_blocks, is_dependent)
    count = len(attributes) // _LAUNCH_ATTRIBUTE.size
    shape = *launch.grid, launch.threads, 1, 1, launch.shared_bytes
    return _LAUNCH_CONFIG.pack(*shape, stream, ctypes.addressof(attributes), count)


class _Parameters(threading.local):
    """A kernel's list of one parameter. Filling it takes a fraction of the time of making it."""

    def __init__(self) -> None:
        parameter = c_char_p()
        self.of_thread = parameter, byref(parameter)


_parameters = _Parameters()


def launcher(
    launches: Iterable[tuple[Function, Launch]], is_dependent: bool = True
) -> Callable[[bytes, int], None]:
    """A function of (argument, stream) that makes the launches in turn. Any thread may call it.

    Each kernel takes one struct. If the launch `is_dependent`, it may start before its predecessor
    in the stream has finished, and must wait for it with `griddepcontrol.wait`.
    """
    loaded = list(launches)
    launch_kernel = _driver().cuLaunchKernelEx
    by_stream: dict[int, list[tuple[bytes, Any, Function]]] = {}

    def launch_all(argument: bytes, stream: int) -> None:
        configured = by_stream.get(stream)
        if configured is None:
            configured = by_stream[stream] = [
                (_config(launch, stream, is_dependent), function.pointer, function)
                for function, launch in loaded
            ]
        parameter, arguments = _parameters.of_thread
        parameter.value = argument
        for config, pointer, function in configured:
            # The driver refuses a function from another context than the current one. That happens
            # when another device is selected, or when this thread has not used CUDA yet.
            if launch_kernel(config, pointer, arguments, None):
                with _made_current(function.context):
                    status = launch_kernel(config, pointer, arguments, None)
                _check(status, f"launch {function.name}")

    return launch_all
