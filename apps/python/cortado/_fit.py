"""From a folder of images to a trained model, as `cortado fit`."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from . import _native
from ._settings import Device, FilePath, Precision, make_settings


@dataclass(frozen=True)
class FitResult:
    """What `fit` left. `Net(result.weights)` opens the model."""

    folder: Path
    task: str
    weights: Path
    """The best ones."""
    report: Path
    measures: dict[str, float]
    """Of those weights, on the validation set."""


def fit(
    data: FilePath,
    *,
    model: FilePath = "",
    weights: FilePath = "",
    out: FilePath = "",
    task: Literal["classes", "tags", "numbers", "masks"] | None = None,
    columns: str | Iterable[str] = (),
    validation_share: float | None = None,
    size: int | None = None,
    augment: Literal["none", "light", "strong"] | None = None,
    mirror: bool | None = None,
    balance: bool = False,
    batch: int | None = None,
    optimizer: Literal["AdamW", "SGD", "LAMB", "Muon"] | None = None,
    rate: float | None = None,
    schedule: Literal["cosine", "linear", "constant"] | None = None,
    epochs: int | None = None,
    test_epochs: int | None = None,
    patience: int | None = None,
    best_by: str = "",
    best_margin: float | None = None,
    seed: int = 1,
    variables: Mapping[str, object] | None = None,
    device: Device | None = None,
    precision: Precision | None = None,
    deterministic: bool = False,
) -> FitResult:
    """Trains a model on class folders, a list of labels, or images beside masks.

    The options are the command's flags, and what is left out is chosen. After an interruption, the
    same call goes on from where it was.
    """
    if batch is not None and batch < 1:
        raise _native.Error(f"batch is {batch}, but must be 1 or more")
    run = make_settings(device, precision, variables, (), None, deterministic, False)
    run.batch = batch or 0
    given = _native.FitSettings()
    given.run = run
    given.data, given.model = os.fspath(data), os.fspath(model)
    given.weights, given.out = os.fspath(weights), os.fspath(out)
    given.columns = [columns] if isinstance(columns, str) else list(columns)
    given.task, given.augment = task or "", augment or ""
    given.optimizer, given.schedule = optimizer or "", schedule or ""
    given.balance, given.best_by, given.seed = balance, best_by, seed
    optional = {
        "validation_share": validation_share,
        "size": size,
        "mirror": mirror,
        "rate": rate,
        "epochs": epochs,
        "test_epochs": test_epochs,
        "patience": patience,
        "best_margin": best_margin,
    }
    for name, value in optional.items():
        if value is not None:
            setattr(given, name, value)
    done = _native.fit(given)
    return FitResult(
        Path(done.folder), done.task, Path(done.weights), Path(done.report), dict(done.measures)
    )
