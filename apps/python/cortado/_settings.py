"""The options that Net, Solver and fit share."""

import json
import os
from collections.abc import Iterable, Mapping
from typing import Literal

import numpy as np

from . import _native
from ._layers import settings_text
from ._native import Error

FilePath = str | os.PathLike[str]
Device = Literal["cpu"] | int
Precision = Literal["fp32", "tf32", "bf16", "fp16", "auto"]


def _value_text(value: object) -> str:
    if isinstance(value, Mapping):
        return f"{{ {settings_text(value)} }}"
    if isinstance(value, list | tuple) and value and all(isinstance(item, str) for item in value):
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, list | tuple | np.ndarray):
        return f"[{', '.join(map(_value_text, value))}]"
    return str(value).lower() if isinstance(value, bool) else str(value)


def make_settings(
    device: Device | None,
    precision: Precision | None,
    variables: Mapping[str, object] | None,
    stages: Iterable[str],
    level: int | None,
    deterministic: bool,
    tune: bool,
) -> _native.Settings:
    if not (device in (None, "cpu") or isinstance(device, int)):
        raise Error(f'device is {device!r}, but must be "cpu" or the index of a GPU')
    settings = _native.Settings()
    settings.cpu = device == "cpu"
    settings.gpu = str(device) if isinstance(device, int) else ""
    settings.precision = precision or ""
    settings.assignments = [
        f"{name}={_value_text(value)}" for name, value in (variables or {}).items()
    ]
    settings.stages = stages if isinstance(stages, str) else ",".join(stages)
    if level is not None:
        settings.level = level
    settings.deterministic, settings.tune = deterministic, tune
    return settings
