"""Finds the shared libraries that torch itself calls, in a process that may hold several copies."""

import ctypes
import sys
from ctypes import byref, c_void_p

from mxfp4._core.torch_internals import extension_path

# From <dlfcn.h> and <link.h>. Both structs are read as arrays of pointers.
_RTLD_DL_LINKMAP = _RTLD_DI_LINKMAP = 2
_DL_INFO_FIELDS = 4
_L_PREV = 4


def _is_interposed(symbol: str, extension: ctypes.CDLL) -> bool:
    """Whether the global scope had `symbol` before `extension` was loaded, as with LD_PRELOAD."""
    process = ctypes.CDLL(None)
    if not hasattr(process, symbol) or not hasattr(process, "dladdr1"):
        return False
    owner, entry, info = c_void_p(), c_void_p(), (c_void_p * _DL_INFO_FIELDS)()
    process.dladdr1(process[symbol], info, byref(owner), _RTLD_DL_LINKMAP)
    process.dlinfo(c_void_p(extension._handle), _RTLD_DI_LINKMAP, byref(entry))
    # The loader lists its libraries in the order of their loading.
    address = entry.value
    while address and address != owner.value:
        address = (c_void_p * (_L_PREV + 1)).from_address(address)[_L_PREV]
    return bool(address)


def library_torch_calls(symbol: str) -> ctypes.CDLL | None:
    """A handle that resolves `symbol` and its library's other functions as torch's own calls do."""
    # A look-up in a library's handle goes on through the libraries that it depends on.
    if not (path := extension_path()):
        return None
    extension = ctypes.CDLL(path)
    if sys.platform == "linux" and _is_interposed(symbol, extension):
        return ctypes.CDLL(None)
    return extension if hasattr(extension, symbol) else None
