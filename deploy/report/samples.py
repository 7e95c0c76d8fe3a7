"""The first rows of what a step has stored."""

from contextlib import suppress

from oncemap.cache.inputs import Variant
from oncemap.cache.journal import Note
from oncemap.cache.store import Cache
from oncemap.notebook import shown_values
from oncemap.refs import Object, from_ipc
from oncemap.sources.format import Parsed, Scan
from oncemap.steps.manifest import Manifest


def sample_of(cache: Cache, note: Note, count: int) -> dict[str, list[str]]:
    """Empty for a step that stores no values, such as a filter."""
    digests = {name: stored.digest for name, stored in _first_columns(cache, note.key).items()} or note.columns
    with suppress(OSError):
        return {
            name: shown_values(from_ipc(cache.get_object(each)).slice(0, count))
            for name, each in digests.items()
            if count
        }
    return {}


def _first_columns(cache: Cache, key: str) -> dict[str, Object]:
    for variant in (cache.get_record("steps", key, list[Variant[Manifest]]) or [])[:1]:
        by_block = variant.value if isinstance(variant.value, list) else [variant.value.shapes]
        edits = (edit for pieces in by_block for edit in pieces if edit.written and edit.rows_out)
        return next(({name: each.values for name, each in edit.written.items()} for edit in edits), {})
    blocks = [block for scan in cache.get_record("steps", key, list[Scan]) or [] for block in scan.parsed]
    blocks += [
        block for each in cache.get_record("steps", key, list[Variant[list[Parsed]]]) or [] for block in each.value
    ]
    return next(({name: each for name, (each, _) in block.columns.items()} for block in blocks if block.num_rows), {})
