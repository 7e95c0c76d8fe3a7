"""`repeat`: a pass over its input for each epoch, with fresh draws and shuffles."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count, islice

from oncemap.combine import concatenate
from oncemap.plan.node import Made, Node, Op, Stream


@dataclass(frozen=True)
class Repeat(Op):
    times: int | None
    first_epoch: int = 0
    varies: bool = True  # Whether random transforms upstream draw anew in each epoch.
    _later_epochs: dict[int, Node] = field(default_factory=dict)

    def run(self, parents: Sequence[Node], repairing: bool) -> Made:
        parts = [node.content for node in self._epochs(parents[0])]
        return Made(concatenate(parts or [parents[0].content.with_blocks([])]))

    def stream(self, parents: Sequence[Node], in_pieces: bool) -> Stream:
        if self.times == 0:
            yield next(parents[0].stream()).with_blocks([])
        for node in self._epochs(parents[0]):
            rows = 0
            for part in node.stream(in_pieces):
                rows += part.num_rows
                yield part
            if not rows and self.times is None:
                return

    def _epochs(self, first: Node) -> Iterator[Node]:
        for epoch in islice(count(self.first_epoch), self.times):
            node = first.at_epoch(epoch if self.varies else 0)
            if node is not first and self.times is not None:
                self._later_epochs[epoch] = node
            yield node

    def is_endless(self, parents: Sequence[Node]) -> bool:
        return self.times is None or (self.times > 0 and parents[0].is_endless)

    def derived_nodes(self) -> Sequence[Node]:
        return list(self._later_epochs.values())

    def for_epoch(self, epoch: int, parents: Sequence[Node]) -> Op:
        return _LaterRepeat(Repeat(self.times, epoch * (self.times or 1), self.varies), parents)


@dataclass(frozen=True)
class _LaterRepeat(Op):
    """A repeat within a repeat goes on counting epochs, from its own first parent."""

    repeat: Repeat
    parents: Sequence[Node]

    def stream(self, parents: Sequence[Node], in_pieces: bool) -> Stream:
        return self.repeat.stream(self.parents, in_pieces)

    def run(self, parents: Sequence[Node], repairing: bool) -> Made:
        return self.repeat.run(self.parents, repairing)

    def derived_nodes(self) -> Sequence[Node]:
        return self.repeat.derived_nodes()

    def is_endless(self, parents: Sequence[Node]) -> bool:
        return self.repeat.is_endless(self.parents)
