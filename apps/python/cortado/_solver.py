"""A solver in pycaffe's manner."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping

from . import _native
from ._native import Error
from ._net import Device, FilePath, Net, Precision, State, make_flags


class Solver:
    """Trains as a solver's prototxt says. Use it from one thread at a time.

    The options are the command's flags. `variables` sets the nets' variables and the solver's
    fields, as `-set` does.
    """

    net: Net
    test_nets: list[Net]

    def __init__(
        self,
        solver: FilePath,
        *,
        device: Device | None = None,
        precision: Precision | None = None,
        variables: Mapping[str, object] | None = None,
        stages: Iterable[str] = (),
        level: int | None = None,
        deterministic: bool = False,
        tune: bool = False,
    ) -> None:
        flags = make_flags(device, precision, variables, stages, level, deterministic, tune)
        self._native, self._state = _native.Solver(os.fspath(solver), flags), State()
        self.net, *self.test_nets = map(self._wrap, self._native.nets())

    @property
    def iter(self) -> int:
        """The iterations done so far."""
        return self._native.iteration()

    def step(self, iterations: int) -> None:
        """Trains. Afterwards `net.blobs` has the last batch's outputs."""
        if iterations < 0:
            raise Error(f"iterations is {iterations}, but must be 0 or more")
        with self._training():
            self._native.step(iterations)

    def solve(self) -> None:
        """Trains to `max_iter`, with the tests and snapshots that the solver asks for."""
        with self._training():
            self._native.solve()

    def test(self, index: int = 0) -> dict[str, float]:
        """Runs a test net over its data, and returns the mean of each output."""
        with self._synchronized():
            return self._native.test(index)

    def snapshot(self) -> str:
        """Writes the weights and the solver's state, and returns the state's path."""
        with self._synchronized():
            return self._native.snapshot()

    def restore(self, state: FilePath) -> None:
        """Continues from a .solverstate."""
        with self._synchronized():
            self._native.restore(os.fspath(state))

    def _wrap(self, native: _native.Net) -> Net:
        net = Net.__new__(Net)
        net._wrap(native, self._state, keep=None)
        return net

    @contextlib.contextmanager
    def _synchronized(self) -> Iterator[None]:
        with self._state.synchronized():
            for net in [self.net, *self.test_nets]:
                net._passes.push_inputs(net._passes.native)
            yield

    @contextlib.contextmanager
    def _training(self) -> Iterator[None]:
        before, passes = self.iter, self.net._passes
        with self._synchronized():
            yield
        if self.iter != before:
            self._native.show_step(passes.native)
            passes.last = passes.native
