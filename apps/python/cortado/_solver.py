"""A solver in pycaffe's manner."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping

from . import _native
from ._layers import settings_text
from ._native import Error
from ._net import Net, State
from ._settings import Device, FilePath, Precision, make_settings
from ._spec import NetSpec


class Solver:
    """Trains as a solver's prototxt says, or trains a NetSpec. Use it from one thread at a time.

    The options are the command's flags. `variables` sets the nets' variables and the solver's
    fields, as `-set` does. `keep` is for `net`, as in Net.
    """

    net: Net
    test_nets: list[Net]

    def __init__(
        self,
        solver: FilePath | NetSpec,
        *,
        weights: FilePath | None = None,
        resume: bool = False,
        keep: Iterable[str] | None = None,
        device: Device | None = None,
        precision: Precision | None = None,
        variables: Mapping[str, object] | None = None,
        stages: Iterable[str] = (),
        level: int | None = None,
        deterministic: bool = False,
        tune: bool = False,
    ) -> None:
        settings = make_settings(device, precision, variables, stages, level, deterministic, tune)
        files = [] if weights is None else [os.fspath(weights)]
        if isinstance(solver, NetSpec):
            own = settings_text({"lr_policy": "fixed", "snapshot_prefix": solver.name or "net"})
            file, text = "", f"{own} net_param {{\n{solver.prototxt()}}}"
        else:
            file, text = os.fspath(solver), ""
        self._native = _native.Solver(file, text, settings, files, resume)
        self._state = State()
        training, *tests = self._native.nets()
        self.net = self._wrap(training, keep, self._native.load)
        self.test_nets = [self._wrap(test, None, test.load) for test in tests]

    @property
    def iter(self) -> int:
        """The iterations done so far."""
        return self._native.iteration()

    def step(self, iterations: int) -> None:
        """Trains. Afterwards `net.blobs` has the last batch's outputs."""
        if iterations < 0:
            raise Error(f"iterations is {iterations}, but must be 0 or more")
        with self._synchronized():
            self._native.step(iterations)

    def solve(self) -> None:
        """Trains to `max_iter`, with the tests and snapshots that the solver asks for."""
        with self._synchronized():
            self._native.solve()

    def apply_update(self) -> None:
        """One iteration with the gradients that `net.backward()` has left, `iter_size` times."""
        with self._synchronized():
            self._native.apply_update()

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

    def _wrap(
        self, native: _native.Net, keep: Iterable[str] | None, load: Callable[[str], None]
    ) -> Net:
        net = Net.__new__(Net)
        net._wrap(native, self._state, keep, load)
        return net

    @contextlib.contextmanager
    def _synchronized(self) -> Iterator[None]:
        with self._state.synchronized():
            for net in [self.net, *self.test_nets]:
                net._inputs.push()
            yield
