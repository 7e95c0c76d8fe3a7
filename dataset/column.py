"""One column of a dataset, read when it is used."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from oncemap.formats import Format

if TYPE_CHECKING:
    from oncemap.api.reading import Reading

_SHOWN = 5


class Column(Sequence[Any]):
    """What `ds["name"]` returns. It equals the list of its values."""

    def __init__(self, source: "Reading", name: str, fields: tuple[str, ...] = ()) -> None:
        self._source, self._name, self._fields = source, name, fields

    def __len__(self) -> int:
        return len(self._source)

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str):
            return Column(self._source, self._name, (*self._fields, key))
        found = self._source._get(key, self._names())[self._name]
        return self._descend([found])[0] if isinstance(key, int | np.integer) else self._descend(found)

    def __iter__(self) -> Iterator[Any]:
        for batch in self._source._in_windows(self._names(), None, Format.batches):
            yield from self._descend(batch[self._name])

    def _names(self) -> list[str]:
        chosen = self._source._traits.format
        return [self._name] if chosen.transform is None else chosen.shown(self._source.column_names)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Column | list) and list(self) == list(other)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
        return np.array(list(self), dtype)

    def __repr__(self) -> str:
        if self._source._traits.is_lazy:
            return f"Column({self._name!r}, lazy)"
        shown = repr(list(self[:_SHOWN]))
        return f"Column({shown[:-1]}, ...])" if len(self) > _SHOWN else f"Column({shown})"

    def _descend(self, values: Any) -> Any:
        for name in self._fields:
            values = [None if value is None else value[name] for value in values]
        return values
