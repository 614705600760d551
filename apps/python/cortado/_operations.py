"""The primitives, on other libraries' tensors."""

import sys
from collections.abc import Callable
from typing import Any

from . import _native

_ON_GPU = (2, 13)  # DLPack's device types for CUDA and its managed memory
_LEGACY_STREAM, _PER_THREAD_STREAM = 1, 2


def _is_tensor(value: object) -> bool:
    return hasattr(value, "__dlpack__") or type(value).__name__ == "PyCapsule"


class _Ordered:
    """A GPU's tensor, whose library makes `stream` wait for its own work when it is exported."""

    def __init__(self, tensor: Any, stream: int) -> None:
        self._tensor, self._stream = tensor, stream or _LEGACY_STREAM

    def __dlpack__(self, **options: object) -> object:
        torch = sys.modules.get("torch")
        if torch is None or not isinstance(self._tensor, torch.Tensor):
            return self._tensor.__dlpack__(**options, stream=self._stream)
        # PyTorch exports only from its current GPU, and nothing that has a gradient. It refuses the
        # per-thread stream too, but that one waits for the legacy stream.
        stream = _LEGACY_STREAM if self._stream == _PER_THREAD_STREAM else self._stream
        with torch.cuda.device(self._tensor.device):
            return self._tensor.detach().__dlpack__(**options, stream=stream)


def _for_stream(tensor: Any, stream: int) -> object:
    on_gpu = hasattr(tensor, "__dlpack_device__") and tensor.__dlpack_device__()[0] in _ON_GPU
    return _Ordered(tensor, stream) if on_gpu else tensor


def _text(value: object) -> str:
    if isinstance(value, tuple | list):
        return ",".join(map(_text, value))
    return str(int(value)) if isinstance(value, bool) else str(value).replace(" ", "")


def _request(
    operation: str, options: dict[str, object], fields: dict[str, object]
) -> tuple[str, str, dict[str, object]]:
    """The problem's line, the options' line, and the tensors."""

    def words(settings: dict[str, object]) -> list[str]:
        return [f"{name}={_text(value)}" for name, value in settings.items() if value is not None]

    tensors = {name: value for name, value in fields.items() if _is_tensor(value)}
    settings = {name: value for name, value in fields.items() if name not in tensors}
    return " ".join([operation, *words(settings)]), " ".join(words(options)), tensors


def prepare(operation: str, options: dict[str, object], fields: dict[str, object]) -> _native.Plan:
    """The plan that run() would use. It takes the tensors' addresses, in the order given here."""
    return _native.prepare(*_request(operation, options, fields))


def run(
    operation: str,
    /,
    *,
    stream: int = 0,
    allocate: Callable[[int], object] | None = None,
    deterministic: bool = False,
    tune: bool = False,
    engine: str | None = None,
    workspace_limit: int | None = None,
    **fields: object,
) -> str:
    """Runs one operation, and returns the name of the engine that did it.

    `fields` are its tensors and settings, by the names that the C API uses; None leaves one out.
    Tensors are DLPack objects on one device. They are read and written where they lie, so the
    caller makes the outputs:

        cortado.run("conv_fprop", x=x, w=w, y=y, pad=(1, 1), activation="relu")

    On a GPU the work is queued on `stream`, a cudaStream_t, behind what the tensors' libraries have
    queued for them, and nothing waits for it. Its workspace comes from `allocate(bytes)`, which
    returns a tensor that may be freed in the stream's order; without that, each stream and each
    captured graph keeps one.
    """
    options: dict[str, object] = {
        "deterministic": deterministic,
        "tune": tune,
        "engine": engine,
        "workspace_limit": workspace_limit,
    }
    line, options_line, tensors = _request(operation, options, fields)
    tensors = {name: _for_stream(tensor, stream) for name, tensor in tensors.items()}
    workspace = None if allocate is None else lambda size: _for_stream(allocate(size), stream)
    return _native.run(line, options_line, tensors, stream, workspace)
