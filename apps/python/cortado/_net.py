"""A net in pycaffe's manner. Arrays are float32 in NCHW order, whatever the device holds."""

import contextlib
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Final, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from . import _native
from ._images import Images, Prediction, as_files, prediction
from ._native import Error
from ._settings import Device, FilePath, Precision, make_settings
from ._spec import NetSpec

TRAIN: Final = "TRAIN"
TEST: Final = "TEST"

Floats = NDArray[np.float32]

_WEIGHTS_ENDINGS = (".caffemodel", ".h5", ".safetensors")


def _floats(values: ArrayLike) -> Floats:
    return np.array(values, dtype=np.float32, order="C")


class Parameter:
    """One of a layer's parameters."""

    def __init__(self, native: _native.Net, layer: int, index: int) -> None:
        self._native, self._place = native, (layer, index)
        # The array that the caller was given. It is held until its changes are on the device, and
        # followed for as long as the caller holds it too.
        self._held: Floats | None = None
        self._lent: weakref.ref[Floats] | None = None
        self._as_read = b""

    @property
    def data(self) -> Floats:
        """Its values. Changes to the array reach the net, and training's reach the array."""
        self._held = self._alive()
        if self._held is None:
            self._held = self._native.read(*self._place, False)
            self._lent, self._as_read = weakref.ref(self._held), self._held.tobytes()
        return self._held

    @property
    def diff(self) -> Floats:
        """A read-only copy of its gradient, from the last backward pass or step."""
        gradient = self._native.read(*self._place, True)
        gradient.flags.writeable = False
        return gradient

    @property
    def shape(self) -> tuple[int, ...]:
        return self.data.shape

    def _alive(self) -> Floats | None:
        return self._lent() if self._lent else None

    def _push(self) -> None:
        if (array := self._alive()) is not None and array.tobytes() != self._as_read:
            self._native.write(*self._place, array)
        self._held = None

    def _pull(self) -> None:
        if (array := self._alive()) is not None:
            array[...] = self._native.read(*self._place, False)
        self._as_read = b"" if array is None else array.tobytes()


class State:
    """What the nets that share a set of parameters know together."""

    def __init__(self) -> None:
        self.parameters: list[Parameter] = []

    @contextlib.contextmanager
    def synchronized(self) -> Iterator[None]:
        """Sends the caller's changes to the device before a call, and fetches its own after."""
        for parameter in self.parameters:
            parameter._push()
        try:
            yield
        finally:
            for parameter in self.parameters:
                parameter._pull()


class _Inputs:
    """The arrays that a net's next pass reads. Apart from Net, so that blobs make no cycle."""

    def __init__(self, native: _native.Net) -> None:
        self.native = native
        sizes = native.sizes()
        self.arrays = {name: np.zeros(sizes[name], np.float32) for name in native.ends()[0]}

    def push(self) -> None:
        for name, values in self.arrays.items():
            self.native.set_input(name, values)


class Blob:
    """A named value between layers."""

    def __init__(self, inputs: _Inputs, name: str) -> None:
        self._inputs, self._name = inputs, name

    @property
    def data(self) -> Floats:
        """An input's array, which the next pass reads; else a read-only copy from the last pass."""
        if self._name in self._inputs.arrays:
            return self._inputs.arrays[self._name]
        return self._read(gradient=False)

    @property
    def diff(self) -> Floats:
        """A read-only copy of its gradient, from the last backward pass."""
        return self._read(gradient=True)

    @property
    def shape(self) -> tuple[int, ...]:
        """Its shape in the next pass."""
        self._inputs.push()
        return tuple(self._inputs.native.sizes()[self._name])

    def reshape(self, *shape: int) -> None:
        """Gives an input a new shape, and zeros. The other blobs follow."""
        if self._name not in self._inputs.arrays:
            raise Error(f'"{self._name}" is not an input; its shape follows theirs')
        self._inputs.arrays[self._name] = np.zeros(shape, np.float32)

    def _read(self, gradient: bool) -> Floats:
        values = self._inputs.native.result(self._name, gradient)
        values.flags.writeable = False
        return values


class Net:
    """One phase of a prototxt, a NetSpec, or the net that weights carry. For one thread at a time.

    `keep` names the blobs that can be read besides the outputs. By default that is all of them,
    which stops layers from being fused; `keep=()` runs as fast as the command does. The other
    options are the command's flags, with `variables` for `-set`.
    """

    blobs: dict[str, Blob]
    params: dict[str, list[Parameter]]
    inputs: list[str]
    outputs: list[str]

    def __init__(
        self,
        model: FilePath | NetSpec | None = None,
        weights: FilePath | None = None,
        phase: Literal["TRAIN", "TEST"] = TEST,
        *,
        keep: Iterable[str] | None = None,
        seed: int | None = None,
        device: Device | None = None,
        precision: Precision | None = None,
        variables: Mapping[str, object] | None = None,
        stages: Iterable[str] = (),
        level: int | None = None,
        deterministic: bool = False,
        tune: bool = False,
    ) -> None:
        if weights in (TRAIN, TEST):  # pycaffe's Net(model, phase)
            weights, phase = None, TRAIN if weights == TRAIN else TEST
        if phase not in (TRAIN, TEST):
            raise Error(f"phase is {phase!r}, but must be cortado.TRAIN or cortado.TEST")
        text = model.prototxt() if isinstance(model, NetSpec) else ""
        prototxt = "NetSpec" if isinstance(model, NetSpec) else os.fspath(model or "")
        if isinstance(model, NetSpec) and "layer {" not in text:
            raise Error("the NetSpec has no layers")
        files = [] if weights is None else [os.fspath(weights)]
        if not files and prototxt.lower().endswith(_WEIGHTS_ENDINGS):
            prototxt, files = "", [prototxt]
        settings = make_settings(device, precision, variables, stages, level, deterministic, tune)
        native = _native.open_net(prototxt, text, files, phase == TRAIN, seed, settings)
        self._wrap(native, State(), keep, native.load)

    def _wrap(
        self,
        native: _native.Net,
        state: State,
        keep: Iterable[str] | None,
        load: Callable[[str], None],
    ) -> None:
        self._native, self._state, self._inputs, self._load = native, state, _Inputs(native), load
        layers = native.layers()
        self.blobs = {top: Blob(self._inputs, top) for _, tops, _ in layers for top in tops}
        self.params = {
            name: [Parameter(native, layer, index) for index in range(count)]
            for layer, (name, _, count) in enumerate(layers)
            if count > 0
        }
        state.parameters += [each for layer in self.params.values() for each in layer]
        self.inputs, self.outputs = native.ends()
        for name in self.blobs if keep is None else keep:
            native.keep(name)

    @property
    def class_names(self) -> list[str]:
        """By label: the weights', the config's, or else the data's. Empty if none names them."""
        return [os.fsdecode(name) for name in self._native.class_names()]

    def forward(self, blobs: Iterable[str] = (), **inputs: ArrayLike) -> dict[str, Floats]:
        """Runs the next batch, and returns the outputs and `blobs`. Inputs may change shape.

        An array for a top of a data layer takes the place of that layer's batch, in this pass.
        Layers that need one of its other tops, such as a loss, run only if that is given too.
        """
        wanted = list(blobs)
        self._native.read_own_data()
        for name, values in inputs.items():
            array = _floats(values)
            self._native.set_input(name, array)
            if name in self._inputs.arrays:
                self._inputs.arrays[name] = array
        for name in wanted:
            self._native.keep(name)
        with self._state.synchronized():
            self._inputs.push()
            outputs = self._native.forward()
        return {name: self._native.result(name, False) for name in outputs + wanted}

    def backward(self, diffs: Iterable[str] = (), **seeds: ArrayLike) -> dict[str, Floats]:
        """Finds the gradients for the last forward pass, and returns the inputs' and `diffs`.

        They are of the net's loss. `seeds` add gradients of the caller's own to the blobs that
        they name.
        """
        wanted = list(diffs)
        for name in self.inputs + wanted:
            self._native.keep(name)
        with self._state.synchronized():
            self._native.backward({name: _floats(values) for name, values in seeds.items()})
        wanted += filter(self._native.has_gradient, self.inputs)
        return {name: self._native.result(name, True) for name in wanted}

    def clear_param_diffs(self) -> None:
        """Forgets the gradients that `backward` has left for the solver's `apply_update`."""
        self._native.clear_gradients()

    def predict(self, images: Images) -> list[Prediction]:
        """The classes, tags, numbers or masks of images, prepared as the net's tests prepare them.

        They are files, folders or lists of them, or uint8 arrays of (height, width, RGB), as Pillow
        gives.
        """
        with self._state.synchronized():
            task, files, names, rows, masks = self._native.predict(as_files(images))
        words = [os.fsdecode(name) for name in names]
        return [
            prediction(task, os.fsdecode(file), words, row, mask)
            for file, row, mask in zip(files, rows, masks, strict=True)
        ]

    def set_input_arrays(self, samples: ArrayLike, labels: ArrayLike, layer: str = "") -> None:
        """Gives a MemoryData layer, by default the net's first layer, what it cycles through."""
        layer = layer or self._native.layers()[0][0]
        self._native.set_memory_data(layer, _floats(samples), _floats(labels))

    def copy_from(self, weights: FilePath) -> None:
        """Loads the layers that a .caffemodel, .h5, .safetensors or .onnx file has, by name."""
        with self._state.synchronized():
            self._load(os.fspath(weights))

    def save(self, weights: FilePath) -> None:
        """Writes the parameters and the net, in the format that the name ends in."""
        with self._state.synchronized():
            self._native.save(os.fspath(weights))
