"""NetSpec's method for each type of layer. The build writes their types into _layers.pyi."""

import functools
import numbers
import os
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from . import _native


@functools.cache
def _types() -> dict[str, tuple[str, int]]:
    return {word: (name, tops) for name, word, tops, _ in _native.layer_schemas()}


def _word_of(type_name: re.Match[str]) -> str:
    return next(
        (word for word, (name, _) in _types().items() if name == type_name[0]), type_name[0]
    )


def _field_text(name: str, value: object) -> str:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return f"{name} {{ {settings_text(value)} }}"
    if isinstance(value, str) and name.endswith("filler"):
        return _field_text(name, {"type": value})
    if isinstance(value, str | bytes | os.PathLike):
        return f'{name}: "' + "".join(f"\\{byte:03o}" for byte in os.fsencode(value)) + '"'
    if isinstance(value, numbers.Real):
        return f"{name}: {str(value).lower()}"
    if not isinstance(value, Iterable):
        raise _native.Error(f"{name} is {value!r}, which no setting can hold")
    items = list(value)
    if name == "shape" and all(isinstance(item, numbers.Integral) for item in items):
        return _field_text(name, {"dim": items})
    return " ".join(_field_text(name, item) for item in items)


def settings_text(settings: Mapping[str, object]) -> str:
    """As prototxt. A list gives a field for each item, and None gives none."""
    return " ".join(_field_text(*item) for item in settings.items() if item[1] is not None)


class Layers:
    layer: Callable[..., Any]

    def __getattr__(self, word: str) -> Callable[..., Any]:
        if word not in _types():
            try:
                _native.NetSpec("").add(word, [], "", f"NetSpec.{word}")
            except _native.Error as error:
                advice = re.sub(r'(?<=Did you mean ")\w+', _word_of, str(error))
                raise AttributeError(advice) from None
            raise AttributeError(f'there is no layer "{word}"')
        type_name, tops = _types()[word]

        def add(*bottoms: object, **settings: object) -> Any:
            result = self.layer(type_name, *bottoms, **settings)
            return result[0] if tops == 1 else result

        return add

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *_types()]
