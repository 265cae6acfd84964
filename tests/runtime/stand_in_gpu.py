"""A stand-in for libcuda and for torch's CUDA side. Calls cross the C ABI, and are decoded by cuda.h's layouts."""

import ctypes
import struct
import threading
from ctypes import CFUNCTYPE, c_int, c_size_t
from dataclasses import dataclass
from functools import partial

import torch

H100 = {75: 9, 76: 0, 16: 132, 97: 232448, 12: 65536, 10: 32, 13: 1980000, 36: 2619000, 37: 5120}
DEVICES = [H100, {**H100, 16: 114}, {**H100, 75: 8, 16: 108, 97: 166912}]  # a smaller H100, and an A100
SIZES = {"i1": "?", "i32": "i", "i64": "q", "u64": "Q", "f32": "f", "f64": "d", "f16": "e"}


class OnGpu(torch.Tensor):
    """Host memory that says it is on the GPU."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    is_cuda = True

    def get_device(self):
        return self.ordinal


def on_gpu(tensor, ordinal=0):
    moved = tensor.as_subclass(OnGpu)
    moved.ordinal = ordinal
    return moved


@dataclass
class Started:
    binary: object
    device: int
    grid: tuple
    block: tuple
    shared: int
    stream: int
    attributes: dict
    values: list


def read(layout, address):
    return struct.unpack(layout, ctypes.string_at(address, struct.calcsize(layout)))


def write(layout, address, *values):
    ctypes.memmove(address, struct.pack(layout, *values), struct.calcsize(layout))


class Library:
    """Contexts are numbered from 1, by device, and a caller's own from 11.

    A module's image is its position in `binaries`, as text.
    As in CUDA, each thread has a stack of contexts, and a function belongs to the context that loaded it.
    """

    def __init__(self):
        self.binaries, self.launches, self.encoded, self.functions = [], [], [], []
        self.thread, self.lock = threading.local(), threading.Lock()
        self.failure, self.peer_access, self.generation = 0, False, 0
        self.unloaded, self.allocated, self.room = [], {}, 1 << 30
        self.message = ctypes.create_string_buffer(b"an illegal memory access was encountered")
        for name in dir(self):
            if name.startswith("cu"):
                method = getattr(self, name)
                prototype = CFUNCTYPE(c_int, *[c_size_t] * (method.__code__.co_argcount - 1))
                callback = prototype(partial(self.answer, method))
                setattr(self, name, ctypes.cast(callback, CFUNCTYPE(c_int)))  # like a CDLL's, it has no argtypes

    def answer(self, method, *arguments):
        with self.lock:
            return method(*arguments) or 0

    @property
    def contexts(self):
        return vars(self.thread).setdefault("contexts", [0])

    def cuInit(self, flags):
        return self.failure

    def cuDriverGetVersion(self, out):
        write("i", out, 13000)

    def cuGetErrorString(self, status, out):
        write("P", out, ctypes.addressof(self.message))

    def cuDeviceGet(self, out, ordinal):
        write("i", out, ordinal & 0xFF)

    def cuDeviceGetName(self, out, size, device):
        write("9s", out, b"Stand-in")

    def cuDeviceGetAttribute(self, out, attribute, device):
        write("i", out, DEVICES[device & 0xFF][attribute & 0xFF])

    def cuPointerGetAttribute(self, out, attribute, address):
        write("i", out, 1)
        return attribute & 0xFF == 3 and not self.peer_access

    def cuDevicePrimaryCtxRetain(self, out, device):
        write("P", out, (device & 0xFF) + 1)

    def cuCtxGetCurrent(self, out):
        write("P", out, self.contexts[-1])

    def cuCtxGetDevice(self, out):
        write("i", out, self.contexts[-1] % 10 - 1)

    def cuCtxGetId(self, context, out):
        write("Q", out, context + self.generation)

    def cuCtxSetCurrent(self, context):
        self.contexts[-1] = context

    def cuCtxPushCurrent_v2(self, context):
        self.contexts.append(context)

    def cuCtxPopCurrent_v2(self, out):
        self.contexts.pop()

    def cuCtxSynchronize(self):
        self.launches.append(f"synchronize {self.contexts[-1] - 1}")

    def cuModuleLoadData(self, out, image):
        write("P", out, int(ctypes.string_at(image)) + 1)
        return 0 if self.contexts[-1] else 201

    def cuModuleUnload(self, module):
        self.unloaded.append(self.binaries[module - 1])

    def cuMemAlloc_v2(self, out, size):
        if size > self.room:
            return 2
        memory = ctypes.create_string_buffer(size)
        self.allocated[ctypes.addressof(memory)] = memory
        write("P", out, ctypes.addressof(memory))

    def cuMemcpyDtoD_v2(self, destination, source, size):
        ctypes.memmove(destination, source, size)

    def cuMemFree_v2(self, address):
        del self.allocated[address]

    def cuModuleGetFunction(self, out, module, name):
        self.functions.append((self.binaries[module - 1], self.contexts[-1]))
        write("P", out, (1 << 40) + len(self.functions) - 1)

    def cuFuncSetAttribute(self, function, attribute, value):
        return 0 if self.functions[function - (1 << 40)][1] == self.contexts[-1] else 400

    def cuFuncGetAttribute(self, out, attribute, function):
        write("i", out, 1024)

    def cuTensorMapEncodeTiled(self, out, kind, rank, base, extents, strides, box, steps, weave, swizzle, l2, fill):
        rank &= 0xFF
        if not self.contexts[-1]:
            return 201
        if out % 64 or read(f"{rank}I", steps) != (1,) * rank:
            return 1
        shape = read(f"{rank}Q", extents), read(f"{rank - 1}Q", strides), read(f"{rank}I", box)
        self.encoded.append((base, kind & 0xFF, *shape, swizzle & 0xFF))
        write("120xq", out, len(self.encoded) - 1)

    def cuLaunchKernelEx(self, config, function, parameters, extra):
        binary, context = self.functions[function - (1 << 40)]
        if context != self.contexts[-1]:
            return 400 if self.contexts[-1] else 201
        *sizes, stream, attributes, count = read("7IPPI", config)
        codes = [SIZES.get(name, "Q") for name in binary.parameters] + ["120xq"] * len(binary.contract.tensor_maps)
        codes += "iii" * bool(binary.contract.takes_grid)
        values = [read(code, at)[0] for code, at in zip(codes, read(f"{len(codes)}P", parameters), strict=True)]
        for at in range(len(binary.parameters), len(binary.parameters) + len(binary.contract.tensor_maps)):
            values[at] = self.encoded[values[at]]
        chosen = dict(read("i4xi", attributes + 72 * at) for at in range(count))
        grid, block = tuple(sizes[:3]), tuple(sizes[3:6])
        self.launches.append(Started(binary, context - 1, grid, block, sizes[6], stream, chosen, values))
        return self.failure
