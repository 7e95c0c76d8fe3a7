"""Choosing the form that rows come in."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self

from oncemap.api.core import Core, Names, names_of
from oncemap.formats import Format


class ChoosingFormat(Core):
    @property
    def format(self) -> dict[str, Any]:
        chosen = self._traits.format
        return {
            "type": "custom" if chosen.transform else chosen.type,
            "format_kwargs": {"transform": chosen.transform} if chosen.transform else dict(chosen.options),
            "columns": list(self._schema.names) if chosen.columns is None else list(chosen.columns),
            "output_all_columns": chosen.output_all_columns,
        }

    def with_format(
        self, type: str | None = None, columns: Names | None = None, output_all_columns: bool = False, **options: Any
    ) -> Self:
        """Rows come as "numpy", "torch", "pandas", "polars" or "arrow", when read and when passed to `map`.

        Args:
            type: None for Python values.
            columns: Only these are given.
            output_all_columns: The others are given too, as Python values.
            options: For NumPy and torch: `dtype`, or None to keep the stored one; `device`.
        """
        chosen = Format(Format.canonical(type), self._format_columns(columns), output_all_columns, options)
        return self._with(format=chosen)

    def with_transform(
        self, transform: Callable[..., Any] | None, columns: Names | None = None, output_all_columns: bool = False
    ) -> Self:
        """Applies a function to each batch that is read. It is not cached."""
        return self._with(format=Format(None, self._format_columns(columns), output_all_columns, {}, transform))

    def set_format(self, *args: Any, **options: Any) -> None:
        """`with_format`, in place."""
        self._traits = self.with_format(*args, **options)._traits

    def set_transform(self, transform: Callable[..., Any] | None, *args: Any, **options: Any) -> None:
        """`with_transform`, in place."""
        self._traits = self.with_transform(transform, *args, **options)._traits

    def reset_format(self) -> None:
        self.set_format()

    @contextmanager
    def formatted_as(self, *args: Any, **options: Any) -> Iterator[None]:
        """`set_format`, for a `with` block."""
        before = self._traits
        self.set_format(*args, **options)
        try:
            yield
        finally:
            self._traits = before

    def _format_columns(self, columns: Names | None) -> tuple[str, ...] | None:
        if columns is not None and not self._traits.is_lazy:
            self._content.require(names_of(columns), "columns")
        return None if columns is None else names_of(columns)
