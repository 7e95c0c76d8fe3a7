"""When each worker was busy, in a bounded number of spans."""

from typing import NamedTuple

_MAX_SPANS = 2000


class Span(NamedTuple):
    worker: str
    began: float
    seconds: float


def bounded(spans: list[Span], workers: int) -> list[Span]:
    """Once there are too many, each is merged with the next of its worker."""
    if len(spans) <= 2 * max(_MAX_SPANS, workers):
        return spans
    merged: list[Span] = []
    is_open = False
    for span in sorted(spans):
        if is_open := not (is_open and merged[-1].worker == span.worker):
            merged.append(span)
        else:
            merged[-1] = merged[-1]._replace(seconds=span.began + span.seconds - merged[-1].began)
    return merged
