"""Stands in for CuPy and cuDNN, so that the GPU backend's own code runs with no GPU.

Memory is NumPy's, kernels are the same source built by g++, and a convolution is computed from the dimensions and
strides that cuDNN is given. Work happens at once, so this shows nothing about streams, races or speed.
"""

import ctypes
import functools
import hashlib
import os
import re
import subprocess
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np

from netrun.backends import Backend, bfloat16
from netrun.backends.cuda import driver
from netrun.formats.files import cache_folder
from netrun.parallel.local import LocalTeam, new_uid
from netrun.plan import ops

PRELUDE = r"""
#include <utility>
#include <ucontext.h>
#define __global__
#define __device__
#define __shared__ static
#define __forceinline__ inline
// <cmath> would take most of the time to compile.
#define MATH(name) template <typename... A> static float name(A... a) { return __builtin_##name(a...); }
MATH(expf) MATH(expm1f) MATH(logf) MATH(log1pf) MATH(powf) MATH(tanhf) MATH(sqrtf)
MATH(fabsf) MATH(fmaf) MATH(fmaxf) MATH(fminf) MATH(rintf)
template <typename A> static A min(A a, A b) { return b < a ? b : a; }
template <typename A> static A max(A a, A b) { return a < b ? b : a; }
static struct { unsigned x; } blockIdx, blockDim, threadIdx;
static float __uint_as_float(unsigned x) { float y; __builtin_memcpy(&y, &x, 4); return y; }
static unsigned __float_as_uint(float x) { unsigned y; __builtin_memcpy(&y, &x, 4); return y; }
static float __fmul_rn(float x, float y) { return x * y; }
static float rsqrtf(float x) { return 1 / sqrtf(x); }
// Threads run last to first. Those of a BLOCK_KERNEL are coroutines, which take turns from barrier to barrier.
// Each is made once, and they switch by jumps, since swapcontext makes a system call.
static void *scheduler[5], *fibres[1024][5], (*body)();
static char stacks[1024][1 << 15];
static unsigned made, running;
__attribute__((noipa)) static void jump(void** to) { __builtin_longjmp(to, 1); }
__attribute__((noipa)) static void change(void** from, void** to) { if (!__builtin_setjmp(from)) jump(to); }
static void __syncthreads() { change(fibres[threadIdx.x], scheduler); }
__attribute__((noipa)) static void make_fibre() {
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {stacks[made], 0, sizeof stacks[0]};
  makecontext(&context, [] { for (;; body(), --running) __syncthreads(); }, 0);
  threadIdx.x = made++;
  if (!__builtin_setjmp(scheduler)) setcontext(&context);
}
static void run_block(bool together) {
  if (!together) {
    for (threadIdx.x = blockDim.x; threadIdx.x--;) body();
    return;
  }
  while (made < blockDim.x) make_fibre();
  for (running = blockDim.x; running;) {
    if (running != blockDim.x) __builtin_trap();  // only some of the threads reached a barrier
    for (threadIdx.x = blockDim.x; threadIdx.x--;) change(scheduler, fibres[threadIdx.x]);
  }
}
// Arguments arrive as cuLaunchKernel takes them.
template <typename... A, size_t... I>
void run(void (*f)(A...), void** a, unsigned grid, unsigned block, bool together, std::index_sequence<I...>) {
  static decltype(f) kernel;
  static void** given;
  kernel = f, given = a, blockDim.x = block, body = [] { kernel(*(A*)given[I]...); };
  for (blockIdx.x = grid; blockIdx.x--;) run_block(together);
}
template <typename... A>
void run(void (*f)(A...), void** a, unsigned g, unsigned b, bool t) {
  run(f, a, g, b, t, std::index_sequence_for<A...>());
}
"""
state = SimpleNamespace(streams=0, captured=None, allocations=0, waits=0, sums=0, memory=80 << 30)


def enqueue(work):
    assert state.streams, "work must go to netrun's own stream"
    work() if state.captured is None else state.captured.append(work)


def copy(target, source, size):
    assert state.captured is None, "CuPy refuses copies while capturing"
    ctypes.memmove(target, source, size)


class DeviceArray(np.ndarray):
    @property
    def data(self):
        ptr = self.ctypes.data
        return SimpleNamespace(
            ptr=ptr,
            copy_from_host_async=lambda host, size, stream: copy(ptr, host, size),
            copy_to_host_async=lambda host, size, stream: copy(host, ptr, size),
            copy_from_device_async=lambda other, size, stream: copy(ptr, other.ptr, size),
        )

    def get(self):
        state.waits += 1
        return np.array(self, order="C")


class Stream:
    def __init__(self, non_blocking, priority=0):
        self.ptr = 7
        self.wait_event = self.record = lambda *_: MagicMock()

    def __enter__(self):
        state.streams += 1

    def __exit__(self, *_):
        state.streams -= 1

    def synchronize(self):
        state.waits += 1

    def begin_capture(self):
        state.captured = []

    def end_capture(self):
        captured, state.captured = state.captured, None
        return SimpleNamespace(launch=lambda stream: [work() for work in captured])


@functools.cache
def built(code):
    text = PRELUDE + code
    for together, name in re.findall(r"^(BLOCK_)?KERNEL (\w+)", code, re.MULTILINE):
        text += f'extern "C" void run_{name}(void** a, int g, int b) {{ run({name}, a, g, b, {len(together)}); }}\n'
    path = cache_folder() / "stand-in" / hashlib.sha256(text.encode()).hexdigest()
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        # A misaligned access, which a GPU does not survive, traps here too.
        flags = "-x c++ -std=c++17 -O1 -shared -fPIC -fno-strict-aliasing -fno-gnu-unique -fcf-protection=none "
        flags += "-fsanitize=alignment -fsanitize-undefined-trap-on-error"
        partial = path.with_suffix(f".{os.getpid()}")
        subprocess.run(["g++", *flags.split(), "-Wl,-Bsymbolic", "-", "-o", partial], input=text, text=True, check=True)
        partial.rename(path)
    return ctypes.CDLL(str(path))


def launch(function, grid, block, arguments):
    assert 0 < grid[0] < 2**31
    values = [np.array(argument) for argument in arguments]
    enqueue(lambda: function((ctypes.c_void_p * len(values))(*(v.ctypes.data for v in values)), *grid, *block))


class CuPy:
    cuda = SimpleNamespace(
        Device=lambda number: MagicMock(mem_info=(state.memory,) * 2, **{"__exit__.return_value": False}),
        Stream=Stream,
        Event=lambda disable_timing: SimpleNamespace(done=True, record=lambda stream: None, synchronize=lambda: None),
        alloc_pinned_memory=lambda size: Backend().allocate(size),
        driver=SimpleNamespace(ctxGetCurrent=lambda: 1),
        get_elapsed_time=lambda start, stop: 1.0,
        memory=SimpleNamespace(OutOfMemoryError=MemoryError),
    )
    get_default_memory_pool = staticmethod(
        lambda: SimpleNamespace(used_bytes=int, total_bytes=int, free_all_blocks=int)
    )
    RawModule = staticmethod(
        lambda code: SimpleNamespace(get_function=lambda name: functools.partial(launch, built(code)[f"run_{name}"]))
    )

    def __getattr__(self, name):
        return getattr(np, name)

    @staticmethod
    def zeros(shape, dtype=float):
        assert state.streams and state.captured is None
        state.allocations += 1
        size = np.prod(shape, dtype=int) * np.dtype(dtype).itemsize
        if size > state.memory:
            raise MemoryError
        return Backend().allocate(size).view(dtype).reshape(shape).view(DeviceArray)

    empty = zeros

    def asarray(self, values, dtype=None):
        array = self.zeros(np.shape(values), dtype or np.asarray(values).dtype)
        array[...] = values
        return array


class Tensor(SimpleNamespace):
    def __getattr__(self, setter):
        return lambda value: setattr(self, setter.removeprefix("set_"), value) or self

    def at(self, addresses):
        dtype = np.dtype(self.data_type)
        assert addresses[self.uid] % 16 == 0
        first = np.frombuffer((ctypes.c_char * dtype.itemsize).from_address(addresses[self.uid]), dtype)
        return np.lib.stride_tricks.as_strided(first, self.dim, np.multiply(self.stride, dtype.itemsize))

    def compute(self, addresses):
        return bfloat16.widen(self.at(addresses)) if self.data_type == "uint16" else self.at(addresses)


class Graph:
    """Has two plans, of which the first is excluded."""

    tensor = Tensor

    def __init__(self, **_):
        self.validate = self.build_operation_graph = self.check_support = lambda: None
        self.create_execution_plans = self.deselect_workspace_greater_than = lambda _: None
        self.select_numeric_notes = self.deselect_numeric_notes = lambda _: None
        self.select_behavior_notes = self.deselect_behavior_notes = lambda _: None
        self.get_execution_plan_count, self.get_plan_name_at_index = lambda: 2, str
        self.get_workspace_size_plan_at_index = lambda index: 1000

    def _node(self, compute):
        self._result = Tensor(compute=compute)
        return self._result

    def _convolution(self, kind, inputs, x, w, y, padding, stride, dilation):
        def compute(addresses):
            xs, ws, ys = (np.array((tensor or result).dim) for tensor in (x, w, y))
            assert (ys[2:] == (xs[2:] + np.multiply(padding, 2) - (ws[2:] - 1) * dilation - 1) // stride + 1).all()
            assert (ys[0], ys[1], xs[1] % ws[1]) == (xs[0], ws[0], 0)
            op = kind(ops.Windows(*map(tuple, (xs[2:], ys[2:], ws[2:], stride, padding, dilation))), xs[1] // ws[1])
            return op.compute(np, *(tensor and tensor.compute(addresses) for tensor in inputs)).reshape(result.dim)

        result = self._node(compute)
        return result

    def conv_fprop(self, image, weight, **window):
        return self._convolution(ops.Convolution, [image, weight, None], image, weight, None, **window)

    def conv_dgrad(self, loss, filter, **window):
        return self._convolution(ops.ConvolutionInputGradient, [loss, filter], None, filter, loss, **window)

    def conv_wgrad(self, image, loss, **window):
        return self._convolution(ops.ConvolutionWeightGradient, [image, loss], image, None, loss, **window)

    def bias(self, input, bias):
        return self._node(lambda addresses: input.compute(addresses) + bias.compute(addresses))

    def add(self, a, b):
        return self.bias(a, b)

    def relu_backward(self, loss, input):
        return self._node(lambda addresses: np.where(input.compute(addresses) > 0, loss.compute(addresses), 0))

    def relu(self, input):
        return self._node(lambda addresses: np.maximum(input.compute(addresses), 0))

    def build_plan_at_index(self, index):
        if not index:
            raise cudnn.cudnnGraphNotSupportedError

    def execute_plan_at_index(self, addresses, workspace, index, handle):
        def work():
            ctypes.memset(workspace, 255, 1000)
            values = self._result.compute(addresses)
            self._result.at(addresses)[...] = bfloat16.narrow(values) if self._result.data_type == "uint16" else values

        assert index == 1
        enqueue(work)


class NcclCommunicator:
    """Sums in the host's shared memory."""

    check_async_error = abort = destroy = staticmethod(lambda: None)

    def __init__(self, ndev, commId, rank):
        self._team = LocalTeam(commId.decode(), rank, ndev)

    def allReduce(self, sendbuf, recvbuf, count, datatype, op, stream):
        assert (sendbuf, datatype, op, stream, state.captured) == (recvbuf, 7, 0, 7, None)
        state.sums += 1
        self._team.add(np.ctypeslib.as_array((ctypes.c_float * count).from_address(recvbuf)), 1)


def install(set_attribute, gpus=1):
    set_attribute(driver, "libraries", lambda number=0: (cupy, cudnn))
    set_attribute(driver, "nccl", lambda: nccl)
    set_attribute(driver, "describe", lambda number: DESCRIPTION)
    set_attribute(driver, "gpu_count", lambda: gpus)


nccl = SimpleNamespace(
    NcclCommunicator=NcclCommunicator,
    NcclError=RuntimeError,
    get_unique_id=lambda: new_uid().encode(),
    NCCL_FLOAT32=7,
    NCCL_SUM=0,
)
cupy = CuPy()
cudnn = MagicMock(
    pygraph=Graph,
    cudnnGraphNotSupportedError=LookupError,
    data_type=SimpleNamespace(FLOAT="float32", BFLOAT16="uint16"),
)
DESCRIPTION = {"Name": "stand-in", "Compute capability": "9.0"}
