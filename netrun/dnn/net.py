"""The net that scripts use, with the methods of `cv2.dnn.Net`."""

import sys
import threading
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from netrun.backends import Backend
from netrun.backends.cuda import driver
from netrun.backends.mode import backend_on, cpu_backend
from netrun.dnn.layers import Floats, Layer, as_matrix
from netrun.dnn.passes import PartialNet
from netrun.errors import DeviceError, also, require, suggestion
from netrun.logs import log

DNN_BACKEND_DEFAULT, DNN_BACKEND_OPENCV, DNN_BACKEND_CUDA = 0, 3, 5
DNN_TARGET_CPU, DNN_TARGET_CUDA, DNN_TARGET_CUDA_FP16 = 0, 6, 7

MOST_PASSES = 4  # sets of outputs that stay ready to run; each has a copy of the weights that it needs


def as_opencv_error() -> AbstractContextManager[None]:
    """Makes netrun's errors instances of `cv2.error` too, for the scripts that catch that."""
    return also(getattr(sys.modules.get("cv2"), "error", Exception))


class Net:
    """A Caffe net, from `readNetFromCaffe` or `readNet`. Its layers are counted from 1, and 0 stands for its inputs."""

    def __init__(self, layers: list[Layer]) -> None:
        self._layers, self._numbers = layers, {layer.name: number for number, layer in enumerate(layers)}
        self._inputs: dict[int, Floats] = {}
        self._passes: dict[tuple[int, ...], PartialNet] = {}  # by the layers wanted; the last used comes last
        self._backend, self._target, self._settings = DNN_BACKEND_DEFAULT, DNN_TARGET_CPU, object()
        self._ticks = 0, 1  # how long the last pass took, and its last layer
        self._lock = threading.RLock()

    def setInput(self, blob: ArrayLike, name: str = "", scalefactor: float = 1, mean: Any = ()) -> None:
        """Keeps (blob - mean) * scalefactor as the named input, or the first. `mean` is for the first channels."""
        index = self._layers[0].outputNameToIndex(name) if name else 0
        if index < 0:
            with as_opencv_error():
                require(
                    False, f"the net has no input {name!r}{suggestion(name, self._layers[0].spec.top, listing=True)}"
                )
        values = as_matrix(blob)
        for channel, value in enumerate(np.ravel(() if mean is None else mean)[: values.shape[1]]):
            values[:, channel] -= value
        if scalefactor != 1:
            values *= scalefactor
        self._inputs[index] = values

    def forward(self, first: Any = None, second: Any = None, /, **named: Any) -> Any:
        """Returns, as in OpenCV:

        - for `forward()` or `forward(outputName)`, the first output of the last layer or of that one;
        - for `forward(outBlobNames)`, a tuple of those layers' first outputs;
        - for `forward(outputBlobs, outputName)`, a tuple of all that layer's outputs. `outputBlobs` is not used.
        """
        names, name = named.get("outBlobNames", first), named.get("outputName", second or first)
        if isinstance(names, list | tuple | np.ndarray) and len(names) and isinstance(names[0], str):
            return tuple(outputs[0] for outputs in self._run(list(names), 1))
        if second is None and "outputBlobs" not in named and isinstance(first, str | None):
            return self._run([name], 1)[0][0]
        return self._run([name if isinstance(name, str) else ""])[0]

    def forwardAndRetrieve(self, outBlobNames: Sequence[str]) -> tuple[tuple[Floats, ...], ...]:
        """Returns all the outputs of each of these layers."""
        return self._run(outBlobNames)

    def getPerfProfile(self) -> tuple[int, NDArray[np.float64]]:
        """Returns the last pass's nanoseconds, in all and by layer. As layers are fused, the last has them all."""
        times = np.zeros(len(self._layers))
        times[self._ticks[1]] = self._ticks[0]
        return self._ticks[0], times[1:]

    def setPreferableBackend(self, backendId: int) -> None:
        self._backend = backendId

    def setPreferableTarget(self, targetId: int) -> None:
        self._target = targetId

    def enableFusion(self, fusion: bool) -> None:
        """Does nothing: netrun chooses its own methods, and any layer's output can be had."""

    enableWinograd = enableFusion

    def empty(self) -> bool:
        return False

    def getLayerNames(self) -> tuple[str, ...]:
        return tuple(layer.name for layer in self._layers[1:])

    def getLayerId(self, layer: str) -> int:
        return self._numbers.get(layer, -1)

    def getLayer(self, layerId: int | str = 0, layerName: str | None = None) -> Layer:
        with as_opencv_error():
            return self._layers[self._number(layerName or layerId)]

    def getLayerTypes(self) -> tuple[str, ...]:
        return tuple(sorted({"__NetInputLayer__", *(layer.type for layer in self._layers[1:])}))

    def getLayersCount(self, layerType: str) -> int:
        return [layer.type or "__NetInputLayer__" for layer in self._layers].count(layerType)

    def getUnconnectedOutLayers(self) -> NDArray[np.int32]:
        """Returns the numbers of the layers that no other reads."""
        read = {pin.layer for layer in self._layers for pin in layer.sources}
        return np.array([number for number in range(len(self._layers)) if number not in read], np.int32)

    def getUnconnectedOutLayersNames(self) -> tuple[str, ...]:
        return tuple(self._layers[number].name for number in self.getUnconnectedOutLayers())

    def getParam(self, layer: int | str, numParam: int = 0) -> Floats:
        return self.getLayer(layer).blobs[numParam]

    def setParam(self, layer: int | str, numParam: int, blob: ArrayLike) -> None:
        blobs: list[ArrayLike] = list(self.getLayer(layer).blobs)
        blobs[numParam] = blob
        self.getLayer(layer).blobs = blobs

    def _number(self, layer: int | str) -> int:
        if not isinstance(layer, str):
            require(
                layer in range(len(self._layers)), f"the layers' ids run from 0 to {len(self._layers) - 1}, not {layer}"
            )
            return int(layer)
        require(layer in self._numbers, f"the net has no layer {layer!r}{suggestion(layer, self._numbers)}")
        return self._numbers[layer]

    def _run(self, names: Sequence[str | None], most: int | None = None) -> tuple[tuple[Floats, ...], ...]:
        with self._lock, as_opencv_error():
            numbers = [
                self._numbers.get(name) or self._number(name) if name else len(self._layers) - 1 for name in names
            ]
            require(numbers and all(numbers), "forward needs the name of a layer, other than the inputs'")
            ready, start = self._pass(tuple(sorted(set(numbers)))), time.perf_counter_ns()
            ready.run(self._inputs)
            results = tuple(ready.results(number, most) for number in numbers)
            self._ticks = time.perf_counter_ns() - start, max(numbers)
            return results

    def _pass(self, wanted: tuple[int, ...]) -> PartialNet:
        on_gpu = self._backend == DNN_BACKEND_CUDA or self._target in (DNN_TARGET_CUDA, DNN_TARGET_CUDA_FP16)
        if (settings := (on_gpu, sum(layer.edits for layer in self._layers))) != self._settings:
            self._passes, self._settings = {}, settings
        ready = self._passes.pop(wanted, None) or PartialNet(self._layers, wanted, self._inputs, _new_backend(on_gpu))
        if len(self._passes) == MOST_PASSES:
            del self._passes[next(iter(self._passes))]
        self._passes[wanted] = ready
        return ready


def _new_backend(on_gpu: bool) -> Backend:
    if on_gpu:
        try:
            driver.libraries(0)
            return backend_on(0)
        except DeviceError as error:
            log.warning("Running on the CPU, not a GPU: %s", error)
    cv2 = sys.modules.get("cv2")
    if cv2 and cv2.getNumThreads() < cv2.getNumberOfCPUs():  # the script has called setNumThreads
        return cpu_backend(max(cv2.getNumThreads(), 1))
    return backend_on(None)
