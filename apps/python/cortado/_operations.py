"""The primitives, on other libraries' tensors."""

from collections.abc import Callable

from . import _native


def _is_tensor(value: object) -> bool:
    return hasattr(value, "__dlpack__") or type(value).__name__ == "PyCapsule"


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

    On a GPU the work is queued on `stream`, a cudaStream_t, and nothing waits for it. Its workspace
    comes from `allocate(bytes)`, which returns a tensor that may be freed in the stream's order;
    without that, each stream keeps one.
    """
    options: dict[str, object] = {
        "deterministic": deterministic,
        "tune": tune,
        "engine": engine,
        "workspace_limit": workspace_limit,
    }
    return _native.run(*_request(operation, options, fields), stream, allocate)
