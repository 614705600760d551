"""Writes cortado/_layers.pyi, a typed method for each layer. Usage: NATIVE_MODULE OUTPUT"""

import importlib.util
import keyword
import sys
from pathlib import Path

HEAD = """\
from collections.abc import Mapping, Sequence
from typing import Literal

from ._spec import Top

def settings_text(settings: Mapping[str, object]) -> str: ...

class Layers:
"""
PLAIN = {
    "bool": "bool",
    "double": "float",
    "float": "float",
    "string": "str",
    "BlobShape": "Sequence[int]",
    "FillerParameter": "str | Mapping[str, object]",
}


def annotation(repeated: bool, kind: str, values: list[str]) -> str:
    other = "int" if kind.startswith(("int", "uint")) else "Mapping[str, object]"
    one = f"Literal{values!r}" if values else PLAIN.get(kind, other)
    return f"{one} | Sequence[{one}]" if repeated else one


def main() -> None:
    spec = importlib.util.spec_from_file_location("_native", sys.argv[1])
    assert spec is not None and spec.loader is not None
    native = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(native)
    text = HEAD
    for type_name, word, tops, fields in native.layer_schemas():
        text += f"    def {word}(\n        self,\n        *bottoms: Top,\n"
        for name, *field in [*fields, ("phase", False, "enum", ["TRAIN", "TEST"])]:
            if not keyword.iskeyword(name):
                text += f"        {name}: {annotation(*field)} = ...,\n"
        result = "Top" if tops == 1 else "tuple[Top, ...]"
        text += f'    ) -> {result}:\n        """Adds a {type_name} layer."""\n'
    Path(sys.argv[2]).write_text(text)


if __name__ == "__main__":
    main()
