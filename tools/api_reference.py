"""Writes docs/api.md from the signatures and docstrings of the installed oncemap. `make docs` runs it."""

import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import oncemap
from oncemap.loading.loader import Loader

PAGE = Path(__file__).parent.parent / "docs" / "api.md"
HEAD = """# API reference

`make docs` writes this page from the docstrings. A name without a description does what its namesake in `datasets`
does; see [Migrating](migrating.md)."""


class _Shown(str):
    __repr__ = str.__str__


def parameters_of(value: Any) -> str:
    """Without annotations, which would double the page and print differently in each Python."""
    if not callable(value) or (inspect.isclass(value) and issubclass(value, Exception | dict)):
        return ""
    parameters = [each for each in inspect.signature(value).parameters.values() if each.name != "self"]
    plain = [each.replace(annotation=each.empty, default=_default(each.default)) for each in parameters]
    return str(inspect.Signature(plain))


def _default(value: Any) -> Any:
    is_literal = value is inspect.Parameter.empty or isinstance(value, None | int | float | str | tuple)
    return value if is_literal else _Shown("...")


def description_of(value: Any) -> str:
    text = inspect.cleandoc(value.__doc__ or "")
    # A dataclass without a docstring is given its signature as one.
    if inspect.isclass(value) and text.startswith(f"{value.__name__}("):
        return ""
    text = re.sub(r"^ {4}(\*{0,2}\w+(?:, \w+)*): ", r"- `\1`: ", text, flags=re.MULTILINE)
    return re.sub(r"^ {8}", "  ", text.replace("Args:\n", ""), flags=re.MULTILINE)


def entry(name: str, value: Any) -> str:
    signature = f"- `{name}{parameters_of(value)}`"
    description = re.sub(r"^(?=.)", "  ", description_of(value), flags=re.MULTILINE)
    return f"{signature}\\\n{description}" if description else signature


def module_section(module: Any, without: tuple[Any, ...]) -> Iterator[str]:
    yield f"## {module.__name__}"
    yield description_of(module)
    members = {name: getattr(module, name) for name in module.__all__}
    yield "\n".join(entry(name, value) for name, value in members.items() if value not in without)


def class_section(kind: type) -> Iterator[str]:
    yield f"## {kind.__name__}"
    yield description_of(kind)
    own = [base for base in reversed(kind.__mro__) if base.__module__.startswith("oncemap")]
    names = sorted({name for base in own for name in vars(base) if not name.startswith("_")})
    yield "\n".join(entry(name, getattr(kind, name)) for name in names)


def page() -> str:
    classes = (oncemap.Dataset, oncemap.DatasetDict, Loader)
    parts = [HEAD, *module_section(oncemap, without=(*classes, oncemap.transforms))]
    parts += [part for kind in classes for part in class_section(kind)]
    return "\n\n".join([*parts, *module_section(oncemap.transforms, without=())]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
