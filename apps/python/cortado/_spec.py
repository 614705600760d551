"""Building a net in code."""

import numbers
import traceback
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from . import _native
from ._layers import Layers, settings_text

if TYPE_CHECKING:
    from ._net import Net
    from ._settings import FilePath
    from ._solver import Solver

_SOLVER_OPTIONS = {
    *("weights", "resume", "keep", "device", "precision"),
    *("stages", "level", "deterministic", "tune"),
}


def _caller() -> str:
    """The file and line that called into this package."""
    for frame, line in traceback.walk_stack(None):
        if frame.f_globals.get("__package__") != __package__:
            return f"{Path(frame.f_code.co_filename).name}:{line}"
    return "NetSpec"


class Top:
    """What a layer of a NetSpec gives. Arithmetic on it adds Formula layers."""

    # So that a NumPy number on the left leaves the operator to us.
    __array_ufunc__ = None

    def __init__(self, spec: "NetSpec", native: _native.Top) -> None:
        self._spec, self._native = spec, native

    @property
    def name(self) -> str:
        return self._native.name

    @property
    def shape(self) -> tuple[int, ...]:
        """In TRAIN, if that phase has it."""
        return tuple(self._native.sizes)

    def __repr__(self) -> str:
        return f"<Top {self.name} {self.shape}>"

    def _formula(self, pattern: str, other: "Top | float") -> "Top":
        if isinstance(other, Top):
            return self._spec.layer("Formula", self, other, formula=pattern.format("x1"))[0]
        if not isinstance(other, numbers.Real):
            raise TypeError(f"arithmetic takes tops and numbers, not {type(other).__name__}")
        return self._spec.layer("Formula", self, formula=pattern.format(f"({float(other)})"))[0]

    def __add__(self, other: "Top | float") -> "Top":
        return self._formula("x0 + {}", other)

    def __radd__(self, other: float) -> "Top":
        return self._formula("{} + x0", other)

    def __sub__(self, other: "Top | float") -> "Top":
        return self._formula("x0 - {}", other)

    def __rsub__(self, other: float) -> "Top":
        return self._formula("{} - x0", other)

    def __mul__(self, other: "Top | float") -> "Top":
        return self._formula("x0 * {}", other)

    def __rmul__(self, other: float) -> "Top":
        return self._formula("{} * x0", other)

    def __truediv__(self, other: "Top | float") -> "Top":
        return self._formula("x0 / {}", other)

    def __rtruediv__(self, other: float) -> "Top":
        return self._formula("{} / x0", other)

    def __pow__(self, other: "Top | float") -> "Top":
        return self._formula("x0 ^ {}", other)

    def __rpow__(self, other: float) -> "Top":
        return self._formula("{} ^ x0", other)

    def __lt__(self, other: "Top | float") -> "Top":
        return self._formula("x0 < {}", other)

    def __le__(self, other: "Top | float") -> "Top":
        return self._formula("x0 <= {}", other)

    def __gt__(self, other: "Top | float") -> "Top":
        return self._formula("x0 > {}", other)

    def __ge__(self, other: "Top | float") -> "Top":
        return self._formula("x0 >= {}", other)

    def __eq__(self, other: "Top | float") -> "Top":  # type: ignore[override]
        return self._formula("x0 == {}", other)

    def __ne__(self, other: "Top | float") -> "Top":  # type: ignore[override]
        return self._formula("x0 != {}", other)

    __hash__ = object.__hash__

    def __bool__(self) -> bool:
        raise TypeError("a top has no value yet; choose with a formula's select(), or use `is`")

    def __neg__(self) -> "Top":
        return self._formula("-x0", 0)


class NetSpec(Layers):
    """A net under construction, with a method for each type of layer, such as `batch_norm`.

    A method takes the layer's bottoms, and its settings by their names. It checks the layer at
    once, and one that is wrong raises and leaves the net as it was.
    """

    def __init__(self, name: str = "") -> None:
        self.name, self._native = name, _native.NetSpec(name)

    def layer(self, type_name: str, /, *bottoms: Top, **settings: object) -> tuple[Top, ...]:
        """Adds a layer by its type's name, such as "BatchNorm", and returns all its tops."""
        for bottom in bottoms:
            if not isinstance(bottom, Top):
                raise TypeError(f"a bottom must be a Top, not {bottom!r}; give settings by name")
        natives = [bottom._native for bottom in bottoms]
        tops = self._native.add(type_name, natives, settings_text(settings), _caller())
        return tuple(Top(self, top) for top in tops)

    def __getitem__(self, name: str) -> Top:
        return Top(self, self._native.top(name))

    def prototxt(self) -> str:
        return self._native.prototxt()

    def net(
        self,
        weights: "FilePath | None" = None,
        phase: Literal["TRAIN", "TEST"] = "TEST",
        **options: Any,
    ) -> "Net":
        """The same as `Net(self, weights, phase, **options)`."""
        from ._net import Net

        return Net(self, weights, phase, **options)

    def solver(self, **settings: Any) -> "Solver":
        """Takes a solver's fields, such as `base_lr`, and Solver's options, such as `device`."""
        from ._solver import Solver

        options = {name: settings.pop(name) for name in _SOLVER_OPTIONS & settings.keys()}
        return Solver(self, variables=settings, **options)
