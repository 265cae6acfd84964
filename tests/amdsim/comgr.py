"""AMD's code object manager, with which HIP reads a code object's metadata and symbols."""

import ctypes
import ctypes.util
from contextlib import ExitStack

LIBRARY = ctypes.util.find_library("amd_comgr")
_EXECUTABLE = 8  # a kind of data
_SYMBOL_SIZE, _SYMBOL_VALUE = 3, 5  # kinds of information about a symbol


def _call(name, *arguments):
    status = getattr(ctypes.CDLL(LIBRARY), f"amd_comgr_{name}")(*arguments)
    assert status == 0, f"amd_comgr_{name} fails with status {status}"


def _result(name, *arguments):
    """Of a function whose last parameter receives a handle or a number."""
    result = ctypes.c_uint64()
    _call(name, *arguments, ctypes.byref(result))
    return result


def kernels_in(image):
    """For each kernel's name: its descriptor's symbol with that one's address and size, and its count of arguments."""
    with ExitStack() as cleanup:

        def node(name, *arguments):
            handle = _result(name, *arguments)
            cleanup.callback(_call, "destroy_metadata", handle)
            return handle

        def text(parent, key):
            handle, size, buffer = node("metadata_lookup", parent, key), ctypes.c_size_t(), None
            _call("get_metadata_string", handle, ctypes.byref(size), buffer)
            buffer = ctypes.create_string_buffer(size.value)
            _call("get_metadata_string", handle, ctypes.byref(size), buffer)
            return buffer.value

        data = _result("create_data", _EXECUTABLE)
        cleanup.callback(_call, "release_data", data)
        _call("set_data", data, ctypes.c_size_t(len(image)), image)
        kernels, found = node("metadata_lookup", node("get_data_metadata", data), b"amdhsa.kernels"), {}
        for index in range(_result("get_metadata_list_size", kernels).value):
            kernel = node("index_list_metadata", kernels, ctypes.c_size_t(index))
            descriptor = text(kernel, b".symbol")
            symbol = _result("symbol_lookup", data, descriptor)
            found[text(kernel, b".name").decode()] = {
                "descriptor": descriptor.decode(),
                "address": _result("symbol_get_info", symbol, _SYMBOL_VALUE).value,
                "size": _result("symbol_get_info", symbol, _SYMBOL_SIZE).value,
                "arguments": _result("get_metadata_list_size", node("metadata_lookup", kernel, b".args")).value,
                "threads": int(text(kernel, b".max_flat_workgroup_size")),
            }
        return found
