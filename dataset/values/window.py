"""What `window` and `group_by_window` hand to a function."""

from typing import Any


class Window(list[Any]):
    """A list of elements that also has the methods of a Dataset, as a window does in tf.data."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        from oncemap import Dataset

        return getattr(Dataset.from_elements(self), name)
