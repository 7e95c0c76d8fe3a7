"""Says where in the data a step failed."""

from contextlib import suppress

from oncemap.blocks import BlockList
from oncemap.cluster.failure import WorkerError
from oncemap.origin import describe_origin
from oncemap.reader import Reader
from oncemap.steps.pieces import FailedRows, Piece
from oncemap.steps.step import Step


def explained(
    error: BaseException,
    step: Step,
    source: BlockList,
    piece: Piece,
    rows: FailedRows | None,
    kept: str | None,
    knows_offset: bool = True,
) -> BaseException:
    offset = piece.offset - step.first_index
    if rows is None:
        if isinstance(error, WorkerError) and piece.numbered is None:
            first, last = offset + piece.start, offset + piece.stop - 1
            error.add_note(f"The task of {step.name} began with rows {first:,} to {last:,}.")
            if step.options.is_pooled:
                error.add_note(
                    "No row was found to cause that. Check the class's constructor, and the memory it needs."
                )
        return error
    first, last = offset + rows.start, offset + rows.stop - 1
    if piece.numbered is not None:
        first = last = int(piece.numbered.positions[rows.start])
    where = f"row {first:,}" if first == last else f"the batch of rows {first:,} to {last:,}"
    if not knows_offset:
        where = "a row" if first == last else "a batch"
    with suppress(OSError):
        if origin := describe_origin(source.blocks[piece.block].origin, rows.start, Reader(source.caches)):
            where += f" ({origin})" if first == last else f" (from {origin})"
    lines = [f"{step.name} failed on {where}.", f"Input: {rows.shown}"]
    if isinstance(error, KeyError) and error.args and error.args[0] not in source.schema.names:
        lines.append(f"The dataset has no column {error.args[0]!r}. Its columns are {source.schema.names}.")
    advice = 'Pass on_error="skip" to go on without such rows.' * (
        isinstance(error, Exception) and step.kind in ("map", "filter")
    )
    error.add_note("\n  ".join(filter(None, [*lines, kept, advice])))
    return error
