"""How a dataset is made. It is kept so that a lazy one can be run, and a lost cache object be made again."""

import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from oncemap.blocks import BlockList
from oncemap.cache.pages import Page
from oncemap.cache.storage import FileVersion
from oncemap.cache.store import MissingObjectError
from oncemap.combine import concatenate
from oncemap.refs import Object
from oncemap.skipped import SetAside
from oncemap.stats import StepStats

T = TypeVar("T")
# Parts of a dataset, in order, each with the types that it has by itself. There is at least one.
Stream = Iterator[BlockList]


class Made(NamedTuple):
    content: BlockList
    objects: Iterable[Object | Page] = ()  # that this step added
    stats: StepStats | None = None
    skipped: Sequence[SetAside] = ()
    key: str | None = None  # in the cache's journal


class Op:
    """Subclasses define `run`, `stream` or both."""

    is_user_code = False
    pins_rows = False

    def run(self, parents: Sequence["Node"], repairing: bool) -> Made:
        """The whole result. When `repairing`, a manifest is not to be trusted."""
        wholes = [Node(Given(parent.content)) for parent in parents]
        return Made(concatenate(list(self.stream(wholes, False))))

    def stream(self, parents: Sequence["Node"], in_pieces: bool) -> Stream:
        """Blocks as `run` gives them; with `in_pieces`, parts of blocks may come as they are ready."""
        yield self.run(parents, False).content

    def is_endless(self, parents: Sequence["Node"]) -> bool:
        return any(parent.is_endless for parent in parents)

    def derived_nodes(self) -> Sequence["Node"]:
        """Those that it made from its parents, and whose rows are in its result."""
        return ()

    def source_files(self) -> Sequence[FileVersion]:
        return ()

    def reads_back(self, folder: str) -> bool:
        """Whether it took in the output that is there, only because that lies within its source."""
        return False

    def stream_key(self, parents: Sequence[str]) -> str | None:
        """In the cache's journal, given those of the steps before it."""
        return None

    def skipped_so_far(self) -> tuple[str, Sequence[SetAside]]:
        """Its name, and what its latest stream has set aside."""
        return "", ()

    def for_epoch(self, epoch: int, parents: Sequence["Node"]) -> "Op":
        """What it is in a later pass of a `repeat` downstream."""
        return self

    def on_picked_rows(self) -> "Op | None":
        """What a loader runs on just the rows that it needs, if each row's result follows from that row alone."""
        return None

    def is_random(self) -> bool:
        """Whether it passes a generator to the user's function."""
        return False

    def freeze(self) -> None:
        """Keeps the user's function as it is now, for later runs."""


@dataclass(frozen=True)
class Given(Op):
    content: BlockList

    def run(self, parents: Sequence["Node"], repairing: bool) -> Made:
        return Made(self.content)


class Node:
    def __init__(self, op: Op, parents: Sequence["Node"] = ()) -> None:
        self.op, self.parents = op, parents
        self.is_endless = op.is_endless(parents)
        # A lazy node is evaluated too when something needs all its rows, but goes on streaming them as before.
        self.is_eager = False
        # Whether a loader gives other values in each epoch, even if the node is eager.
        self.draws_anew: bool = op.on_picked_rows() is not None and (op.is_random() or parents[0].draws_anew)
        self._made: Made | None = None
        self._inputs: list[BlockList | None] = []
        self._keys = self._keys_by(None)

    @property
    def content(self) -> BlockList:
        return self.evaluate().content

    def user_code(self) -> list[Op]:
        """What streaming it may run of that."""
        return [node.op for node in self._ancestry() if node.op.is_user_code and not (node.is_eager or self.is_eager)]

    def source_files(self) -> list[FileVersion]:
        """Also those that a stream has not come to."""
        return [*self.content.files, *(file for node in self._ancestry() for file in node.op.source_files())]

    def reads_back(self, folder: str) -> bool:
        return any(node.op.reads_back(folder) for node in self._ancestry())

    def evaluate(self) -> Made:
        if self.is_endless:
            raise ValueError("This dataset is endless. Cut it with take(n) first.")
        return self._made or self._make(repairing=False)

    def stream(self, in_pieces: bool = False) -> Stream:
        return iter([self.content]) if self.is_eager else self.op.stream(self.parents, in_pieces)

    def at_epoch(self, epoch: int, keeps_eager: bool = False) -> "Node":
        """The same plan with fresh random draws and shuffles. What has none is shared."""
        copies: dict[Node, Node] = {}
        for node in self._ancestry() if epoch else ():
            is_pinned = node.op.pins_rows and copies[placing := node.parents[0]._placing_rows()] is not placing
            if is_pinned or (keeps_eager and node.is_eager):
                copies[node] = node
                continue
            op, parents = node.op.for_epoch(epoch, node.parents), [copies[parent] for parent in node.parents]
            copies[node] = node if op is node.op and parents == list(node.parents) else Node(op, parents)
        return copies.get(self, self)

    def _placing_rows(self) -> "Node":
        """The last one that has a say in which row is where."""
        node = self
        while node.op.on_picked_rows() is not None:
            node = node.parents[0]
        return node

    def history(self) -> list[StepStats]:
        return [node._made.stats for node in self._ancestry() if node._made and node._made.stats]

    def step_keys(self) -> Sequence[str]:
        """In the cache's journal: its own, or else those of the nearest steps before it."""
        return self._keys

    def _keys_by(self, made: Made | None) -> Sequence[str]:
        before = list(dict.fromkeys(key for parent in self.parents for key in parent._keys))
        own = made.key if made else self.op.stream_key(before)
        return [own] if own else before

    def skipped(self) -> list[tuple[str, SetAside]]:
        """By each step up to this one, with that step's name."""
        found = []
        for node in self._ancestry():
            made = node._made
            name, parts = (made.stats.name, made.skipped) if made and made.stats else node.op.skipped_so_far()
            found += [(name, part) for part in parts]
        return found

    def repairing(self, action: Callable[[], T]) -> T:
        """Runs `action`, again after each repair that it turns out to need."""
        return _with_repairs(action, [self])

    def repair(self, digest: str) -> None:
        for node in self._ancestry():
            for derived in node.op.derived_nodes():
                derived.repair(digest)
            if node._made is not None:
                is_owner = any(made.digest == digest for made in node._made.objects)
                # A function that is not deterministic gives other rows the second time.
                is_outdated = any(
                    old is not None and old is not parent.content and old.identity != parent.content.identity
                    for old, parent in zip(node._inputs, node.parents, strict=True)
                )
                if is_owner or is_outdated:
                    node._make(repairing=is_owner)

    def _make(self, repairing: bool) -> Made:
        def make() -> Made:
            if any(parent.is_endless for parent in self.parents):
                return Made(concatenate(list(self.op.stream(self.parents, False))))
            return self.op.run(self.parents, repairing)

        made = _with_repairs(make, self.parents)
        if self._made is not None and _gaps(made) != _gaps(self._made):
            # Positions that were taken from it would no longer fit.
            raise RuntimeError("Lost cache objects were made again, and other rows failed this time. Start over.")
        self._made = made
        self._keys = self._keys_by(self._made)
        self._inputs = [parent._made.content if parent._made else None for parent in self.parents]
        return self._made

    def _ancestry(self) -> list["Node"]:
        """Parents before children, each once. A loop can chain more steps than recursion allows."""
        ordered: dict[Node, None] = {}
        stack = [self]
        while stack:
            waiting = [parent for parent in stack[-1].parents if parent not in ordered]
            if waiting:
                stack += reversed(waiting)
            else:
                ordered[stack.pop()] = None
        return list(ordered)

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process gets the rows alone, unless it has to run the plan."""
        if self._made is not None and not self.draws_anew and self.at_epoch(1, keeps_eager=True) is self:
            return _restored, (None, (), self.content, self.is_eager)
        import cloudpickle

        content = self._made.content if self._made else None
        return _restored, (cloudpickle.dumps(self.op), self.parents, content, self.is_eager)


def _restored(op: bytes | None, parents: Sequence[Node], content: BlockList | None, is_eager: bool) -> Node:
    node = Node(Given(content) if content is not None and op is None else pickle.loads(op or b""), parents)
    node.is_eager = is_eager
    if content is not None:
        node._made, node._inputs = Made(content), [None] * len(parents)
    return node


def require_same_rows(before: BlockList, repaired: BlockList) -> None:
    """For a reader that is partway through."""
    if before.offsets != repaired.offsets:
        raise RuntimeError("Lost cache objects were made again, and came out with other rows. Start over.")


def _gaps(made: Made) -> list[object]:
    return [part.positions for part in made.skipped]


def _with_repairs(action: Callable[[], T], sources: Sequence[Node]) -> T:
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
            source.repair(digest)
