"""How a dataset was made, kept so that a lost or damaged cache object can be made again."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from oncemap.blocks import BlockList
from oncemap.cache.store import MissingObjectError
from oncemap.refs import Object
from oncemap.stats import StepStats

T = TypeVar("T")


class Made(NamedTuple):
    content: BlockList
    objects: Sequence[Object] = ()  # that this step added
    stats: StepStats | None = None


# Takes the parents' contents, and whether to distrust the step's manifest.
Recipe = Callable[[Sequence[BlockList], bool], Made]


class Lineage:
    def __init__(self, recipe: Recipe, parents: Sequence["Lineage"] = ()) -> None:
        self._recipe: Recipe | None = recipe
        self._parents = parents
        self._make(repairing=False)

    @classmethod
    def of(cls, content: BlockList) -> "Lineage":
        return cls(lambda inputs, repairing: Made(content))

    @property
    def content(self) -> BlockList:
        return self._made.content

    def history(self) -> list[StepStats]:
        steps = [node._made.stats for node in self._ancestry()]
        return [stats for stats in steps if stats is not None]

    def repairing(self, action: Callable[[], T]) -> T:
        """Runs `action`, again after each repair that it turns out to need."""
        return _with_repairs(action, [self])

    def _make(self, repairing: bool) -> None:
        def make() -> Made:
            self._inputs = [parent.content for parent in self._parents]
            assert self._recipe is not None
            return self._recipe(self._inputs, repairing)

        self._made = _with_repairs(make, self._parents)

    def _ancestry(self) -> list["Lineage"]:
        """Parents before children, each once. A loop can chain more steps than recursion allows."""
        ordered: dict[Lineage, None] = {}
        stack = [self]
        while stack:
            waiting = [parent for parent in stack[-1]._parents if parent not in ordered]
            if waiting:
                stack += reversed(waiting)
            else:
                ordered[stack.pop()] = None
        return list(ordered)

    def _repair(self, digest: str) -> None:
        for node in self._ancestry():
            is_owner = any(made.digest == digest for made in node._made.objects)
            # A function that is not deterministic gives other rows the second time.
            is_outdated = any(
                old is not parent.content and old.identity != parent.content.identity
                for old, parent in zip(node._inputs, node._parents, strict=True)
            )
            if node._recipe is not None and (is_owner or is_outdated):
                node._make(repairing=is_owner)

    def __getstate__(self) -> dict[str, Any]:
        # Recipes hold the user's functions. Another process gets the rows alone.
        return {"_made": Made(self.content), "_recipe": None, "_parents": (), "_inputs": []}


def _with_repairs(action: Callable[[], T], sources: Sequence[Lineage]) -> T:
    tried = set()
    while True:
        try:
            return action()
        except MissingObjectError as error:
            if error.digest in tried:
                raise
            digest = error.digest
        tried.add(digest)
        for source in sources:
            source._repair(digest)
