"""One layer that runs on arrays, with no prototxt."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any, Literal

import numpy as np

from netrun.backends import backend_on, default_backend
from netrun.errors import NetrunError, require, shape_text, suggestion
from netrun.formats import schema
from netrun.formats.definitions.prototxt import NetDefinition
from netrun.layer_types import LayerType
from netrun.layer_types.on_host.python import Layer
from netrun.net import Blob, Net
from netrun.net.copying import backend_maker
from netrun.net.gradient_check import check_layer
from netrun.net.runtime.synced_array import Tensor
from netrun.plan.graph import Array, Shape
from netrun.pycaffe.fields import layer_message

_CLASSES = "netrun_given_layer"  # the module that a class seems to come from, while its net is built


class Module:
    """One layer, to be called on arrays.

    `kind` is a type's name or a subclass of netrun.Layer, and `fields` are as for NetSpec's layers.

    `device` is "cpu" or a GPU's number; by default it is what `set_mode_gpu` and `set_device` chose. Results are NumPy
    arrays on the CPU and CuPy arrays on a GPU, and are the caller's to keep.
    """

    def __init__(
        self,
        kind: str | type[Layer],
        *,
        device: Literal["cpu"] | int | None = None,
        phase: int = schema.TRAIN,
        ntop: int = 1,
        **fields: Any,
    ) -> None:
        self._class = None if isinstance(kind, str) else kind
        if isinstance(kind, str):
            require(kind in LayerType.types, f"unknown layer type {kind!r}{suggestion(kind, LayerType.types)}")
        else:
            require(isinstance(kind, type) and issubclass(kind, Layer), f"{kind!r} is not a subclass of netrun.Layer")
            fields = {"name": kind.__name__, "module": _CLASSES, "layer": kind.__name__} | fields
        self._tops = [f"output {slot}" for slot in range(ntop)]
        kind = kind if isinstance(kind, str) else "Python"
        self._spec = layer_message(kind, fields, name=kind, top=self._tops)
        require(
            device in (None, "cpu") or isinstance(device, int), f"the device is 'cpu' or a GPU's number, not {device!r}"
        )
        self._backend = default_backend() if device is None else backend_on(None if device == "cpu" else device)
        self._phase, self._built, self._ran = phase, list[Net](), False
        self._stored: list[Array] = []  # the inputs' diffs after a Python layer's forward pass

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_spec": self._spec.SerializeToString(), "_backend": backend_maker(self._backend)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _spec=schema.LayerParameter.FromString(state["_spec"]))
        self._backend = self._net.parameters.backend if self._built else state["_backend"]()

    def build(self, *shapes: Shape) -> "Module":
        """Make the parameters, for inputs of these shapes. The first `forward` does this otherwise."""
        require(not self._built, f"the {self._spec.name} is built already")
        self._spec.bottom[:] = [f"input {slot}" for slot in range(len(shapes))]
        with self._importable():
            self._built.append(Net(self._definition(shapes), self._phase, backend=self._backend))
        return self

    def forward(self, *inputs: Array) -> Any:
        """The output, or a tuple of several. The inputs' shapes may change, as far as the parameters allow."""
        if not self._built:
            self.build(*map(np.shape, inputs))
        net = self._net
        require(len(inputs) == len(net.inputs), f"expected {len(net.inputs)} inputs, as before, but got {len(inputs)}")
        with _on_device(self._backend), net.synchronised():
            self._ran = False
            for name, values in zip(net.inputs, inputs, strict=True):
                net.blobs[name].values.reshape(np.shape(values))
                _put(net.blobs[name].values, values)
                if self._class:  # it may leave some of a gradient unwritten, or add to it
                    net.blobs[name].tensor(diff=True).replace(0)
            net.executor.forward(net.executor.all_layers).wait()
            if self._class:  # each backward pass starts from what the layer's forward pass stored
                self._stored = [np.array(net.blobs[name].read(diff=True)) for name in net.inputs]
            self._ran = True
            return _copies([net.blobs[name].values for name in self._tops])

    __call__ = forward

    def backward(self, *gradients: Array) -> Any:
        """From the gradient of each output of the last `forward`, that of each input. It overwrites `grads`.

        A loss needs none.
        """
        require(self._ran, "backward needs a forward pass before it")
        net = self._net
        tops, weights = [net.blobs[name] for name in self._tops], net.wiring.layers[-1].loss_weights
        if not gradients and any(weights):
            gradients = tuple(np.full(top.shape, weight) for top, weight in zip(tops, weights, strict=True))
        got, expected = list(map(np.shape, gradients)), [top.shape for top in tops]
        require(got == expected, f"expected gradients of the outputs' shapes, {expected}, but got {got}")
        with _on_device(self._backend), net.synchronised():
            for top, values in zip(tops, gradients, strict=True):
                _put(top.tensor(diff=True), values)
            for name, stored in zip(net.inputs, self._stored, strict=False):
                net.blobs[name].tensor(diff=True).replace(stored)
            net.executor.backward(net.executor.all_layers, accumulate=False)
            return _copies([net.blobs[name].tensor(diff=True) for name in net.inputs])

    @property
    def params(self) -> "Arrays":
        return Arrays(self._net.params.get(self._spec.name, []), "values")

    @property
    def grads(self) -> "Arrays":
        return Arrays(self._net.params.get(self._spec.name, []), "gradient")

    def check_gradients(self, *inputs: Array) -> None:
        """Raise an error if they differ from finite differences in float64. Integer inputs are taken for labels."""
        self.forward(*inputs)
        bottoms = {name: self._net.blobs[name].values.read() for name in self._net.inputs}
        wanted = [values.dtype.kind == "f" for values in inputs]
        weights = [blob.values.read() for blob in self._net.params.get(self._spec.name, [])]
        with self._importable():
            definition = self._definition(map(np.shape, inputs))
            for finding in check_layer(definition, len(inputs), self._phase, bottoms, wanted, weights):
                if finding.fault:
                    raise NetrunError(f"{self._spec.name}, {finding.blob}: {finding.fault}")

    def _definition(self, shapes: Iterable[Shape]) -> NetDefinition:
        net = schema.NetParameter(force_backward=True)
        for name, shape in zip(self._spec.bottom, shapes, strict=True):
            net.layer.add(name=name, type="Input", top=[name], input_param={"shape": [{"dim": shape}]})
        net.layer.append(self._spec)
        return NetDefinition(net, Path("Module"))

    @property
    def _net(self) -> Net:
        require(self._built, "the parameters' shapes depend on the inputs'; call forward, or build(*shapes), first")
        return self._built[0]

    @contextmanager
    def _importable(self) -> Iterator[None]:
        """A Python layer is found by its name, which a class in a notebook or in a function does not have."""
        sys.modules[_CLASSES] = module = ModuleType(_CLASSES)
        setattr(module, self._spec.python_param.layer, self._class)
        try:
            yield
        finally:
            sys.modules.pop(_CLASSES, None)


class Arrays:
    """A module's parameters, or their gradients. Each can be changed in place, or set to an array of its kind."""

    def __init__(self, blobs: Sequence[Blob], side: str) -> None:
        self._tensors: list[Tensor] = [getattr(blob, side) for blob in blobs]

    def __len__(self) -> int:
        return len(self._tensors)

    def __iter__(self) -> Iterator[Array]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, slot: int) -> Array:
        tensor = self._tensors[slot]
        return tensor.export() if tensor.backend.xp is np or tensor.mirror is not None else tensor.array

    def __setitem__(self, slot: int, values: Array) -> None:
        tensor = self._tensors[slot]
        dtype, shape = getattr(values, "dtype", type(values).__name__), np.shape(values)
        require(
            shape == tensor.shape and dtype == tensor.backend.real,
            f"parameter {slot} is {shape_text(tensor.shape)} of {tensor.backend.real}, "
            f"not {shape_text(shape)} of {dtype}",
        )
        with _on_device(tensor.backend):
            tensor.write(tensor.backend.read(tensor.backend.xp.asarray(values)))


@contextmanager
def _on_device(backend: Any) -> Iterator[None]:
    """On a GPU the caller has one stream and netrun another, so each waits for the other's work."""
    if backend.xp is np:
        yield
        return
    with backend.device.active():
        backend.xp.cuda.Device(backend.device.number).synchronize()
        yield
        backend.synchronize()


def _put(tensor: Tensor, values: Array) -> None:
    """Once a pass has given the tensor storage, values go there directly."""
    backend = tensor.backend
    if tensor.array is None or tensor.mirror is not None:
        tensor.replace(backend.read(backend.xp.asarray(values)))
    else:
        tensor.array[...] = backend.xp.asarray(values)


def _copies(tensors: Sequence[Tensor]) -> Any:
    arrays = tuple(
        t.backend.xp.asarray(t.read() if t.array is None or t.mirror is not None else t.array).copy("C")
        for t in tensors
    )
    return arrays[0] if len(arrays) == 1 else arrays
