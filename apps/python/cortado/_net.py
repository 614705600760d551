"""A net in pycaffe's manner. Arrays are float32 in NCHW order, whatever the device holds."""

import contextlib
import os
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Final, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from . import _native
from ._native import Error

TRAIN: Final = "TRAIN"
TEST: Final = "TEST"

Floats = NDArray[np.float32]
FilePath = str | os.PathLike[str]
Device = Literal["cpu"] | int
Precision = Literal["fp32", "tf32", "bf16", "fp16"]


def make_flags(
    device: Device | None,
    precision: Precision | None,
    variables: Mapping[str, object] | None,
    stages: Iterable[str],
    level: int | None,
    deterministic: bool,
    tune: bool,
) -> _native.Flags:
    if not (device in (None, "cpu") or isinstance(device, int)):
        raise Error(f'device is {device!r}, but must be "cpu" or the index of a GPU')
    flags = _native.Flags()
    flags.cpu = device == "cpu"
    flags.gpu = str(device) if isinstance(device, int) else ""
    flags.precision = precision or ""
    flags.assignments = [
        f"{name}={str(value).lower() if isinstance(value, bool) else value}"
        for name, value in (variables or {}).items()
    ]
    flags.stages = stages if isinstance(stages, str) else ",".join(stages)
    if level is not None:
        flags.level = level
    flags.deterministic, flags.tune = deterministic, tune
    return flags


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


class _Passes:
    """A net's inputs, and its last results. Apart from Net, so that blobs make no cycle with it."""

    def __init__(self, native: _native.Net) -> None:
        self.native = self.last = native
        sizes, inputs, self.outputs = native.blobs()
        self.inputs = {name: np.zeros(sizes[name], np.float32) for name in inputs}

    def push_inputs(self, native: _native.Net) -> None:
        for name, values in self.inputs.items():
            native.set_input(name, values)

    def result(self, name: str, gradient: bool = False) -> Floats:
        values = self.last.result(name, gradient)
        if values is None:
            call = "backward" if gradient else "forward"
            raise Error(
                f'the last pass left no {"gradient" if gradient else "value"} for "{name}"; call '
                f"{call}() on a net that keeps this blob"
            )
        return values


class Blob:
    """A named value between layers."""

    def __init__(self, passes: _Passes, name: str) -> None:
        self._passes, self._name = passes, name

    @property
    def data(self) -> Floats:
        """An input's array, which the next pass reads; else a read-only copy from the last pass."""
        if self._name in self._passes.inputs:
            return self._passes.inputs[self._name]
        return self._read(gradient=False)

    @property
    def diff(self) -> Floats:
        """A read-only copy of its gradient, from the last backward pass."""
        return self._read(gradient=True)

    @property
    def shape(self) -> tuple[int, ...]:
        """Its shape in the next pass."""
        self._passes.push_inputs(self._passes.native)
        return tuple(self._passes.native.blobs()[0][self._name])

    def reshape(self, *shape: int) -> None:
        """Gives an input a new shape, and zeros. The other blobs follow."""
        if self._name not in self._passes.inputs:
            raise Error(f'"{self._name}" is not an input; its shape follows theirs')
        self._passes.inputs[self._name] = np.zeros(shape, np.float32)

    def _read(self, gradient: bool) -> Floats:
        values = self._passes.result(self._name, gradient)
        values.flags.writeable = False
        return values


class Net:
    """The layers of one phase of a prototxt. Use it from one thread at a time.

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
        model: FilePath,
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
        flags = make_flags(device, precision, variables, stages, level, deterministic, tune)
        self._wrap(_native.open_net(os.fspath(model), phase == TRAIN, seed, flags), State(), keep)
        if weights is not None:
            self.copy_from(weights)

    def _wrap(self, native: _native.Net, state: State, keep: Iterable[str] | None) -> None:
        self._state, self._passes = state, _Passes(native)
        self._forwards = 0
        self._seeded: dict[tuple[str, ...], _native.Net] = {}
        self._memory_data: dict[str, tuple[Floats, Floats]] = {}
        layers = native.layers()
        self.blobs = {top: Blob(self._passes, top) for _, tops, _ in layers for top in tops}
        self.params = {
            name: [Parameter(native, layer, index) for index in range(count)]
            for layer, (name, _, count) in enumerate(layers)
            if count > 0
        }
        state.parameters += [each for layer in self.params.values() for each in layer]
        self.inputs, self.outputs = list(self._passes.inputs), self._passes.outputs
        self._kept = [*(self.blobs if keep is None else keep)]
        for name in self._kept:
            native.keep(name)

    def forward(self, blobs: Iterable[str] = (), **inputs: ArrayLike) -> dict[str, Floats]:
        """Runs the next batch, and returns the outputs and `blobs`. Inputs may change shape."""
        passes, wanted = self._passes, list(blobs)
        for name, values in inputs.items():
            if name not in passes.inputs:
                raise Error(f'the net has no input "{name}"; its inputs are {self.inputs}')
            passes.inputs[name] = _floats(values)
        for name in wanted:
            passes.native.keep(name)
        with self._state.synchronized():
            passes.push_inputs(passes.native)
            passes.native.forward(self._forwards)
        self._forwards += 1
        passes.last = passes.native
        return {name: passes.result(name) for name in self.outputs + wanted}

    def backward(self, diffs: Iterable[str] = (), **seeds: ArrayLike) -> dict[str, Floats]:
        """Finds the gradients for the last forward pass, and returns the inputs' and `diffs`.

        They are of the net's loss. `seeds` add gradients of the caller's own to the blobs that
        they name. Inputs get theirs only if the net has `force_backward: true`.
        """
        if self._forwards == 0:
            raise Error("backward() needs a forward pass; call forward() first")
        given = {name: _floats(values) for name, values in seeds.items()}
        native, wanted = self._net_for(given), [*self.inputs, *diffs]
        for name in self._kept + wanted:
            native.keep(name)
        for name, values in given.items():
            native.set_input(f"{name} diff", values)
        with self._state.synchronized():
            self._passes.push_inputs(native)
            native.backward(self._forwards - 1)
        self._passes.last = native
        return {name: self._passes.result(name, gradient=True) for name in wanted}

    def set_input_arrays(self, samples: ArrayLike, labels: ArrayLike, layer: str = "") -> None:
        """Gives a MemoryData layer, by default the net's first layer, what it cycles through."""
        layer = layer or self._passes.native.layers()[0][0]
        arrays = _floats(samples), _floats(labels)
        self._passes.native.set_memory_data(layer, *arrays)
        self._memory_data[layer] = arrays
        self._seeded.clear()
        self._forwards = 0

    def copy_from(self, weights: FilePath) -> None:
        """Loads the layers that a .caffemodel, .h5 or .safetensors file has, by name."""
        with self._state.synchronized():
            self._passes.native.load(os.fspath(weights))

    def save(self, weights: FilePath) -> None:
        """Writes the parameters, in the format that the name ends in."""
        with self._state.synchronized():
            self._passes.native.save(os.fspath(weights))

    def _net_for(self, seeds: dict[str, Floats]) -> _native.Net:
        if not seeds:
            return self._passes.native
        for name, values in seeds.items():
            if name not in self.blobs:
                raise Error(f'the net has no blob "{name}"')
            if values.shape != (shape := self.blobs[name].shape):
                raise Error(f'"{name}" is {shape}, but its gradient is {values.shape}')
        names = tuple(seeds)
        if names not in self._seeded:
            self._seeded[names] = self._passes.native.with_seeds(names)
            for layer, arrays in self._memory_data.items():
                self._seeded[names].set_memory_data(layer, *arrays)
        return self._seeded[names]
