"""Says why a step has to run, by comparing it with the nearest earlier run of a step of that name."""

from collections.abc import Mapping, Sequence

from msgspec import Struct

from oncemap.cache.digest import key_of
from oncemap.cache.fingerprint import Part
from oncemap.cache.inputs import HASH_SEED, Input
from oncemap.cache.storage import FileVersion, public_url
from oncemap.cache.storage.requests import overlapping
from oncemap.cache.store import Cache

TYPE_OF = "the type of "  # begins the name of a part for each column that is read
_MAX_RUNS = 8
_MAX_SHOWN = 3
_MARK_BYTES = 6


class Run(Struct):
    """Digests only, but for numbers that are plainly no secret."""

    parts: dict[str, Part]
    columns: dict[str, str]  # the identity of each column that was read
    files: bytes  # for each source file, a mark of its name and one of its version

    @classmethod
    def of(cls, parts: Mapping[str, Part], columns: Mapping[str, str], files: Sequence[FileVersion]) -> "Run":
        marks = (key_of(public_url(file.url))[: 2 * _MARK_BYTES] + file.identity[: 2 * _MARK_BYTES] for file in files)
        return cls(dict(parts), dict(columns), bytes.fromhex("".join(marks)))

    def versions(self) -> dict[bytes, bytes]:
        starts = range(0, len(self.files), 2 * _MARK_BYTES)
        return {self.files[at : at + _MARK_BYTES]: self.files[at + _MARK_BYTES : at + 2 * _MARK_BYTES] for at in starts}

    def is_of_other_files(self, other: "Run") -> bool:
        """As another split is."""
        return bool(self.files and other.files) and self.versions().keys().isdisjoint(other.versions())


class History:
    def __init__(self, cache: Cache, name: object, run: Run) -> None:
        """It adds this run, and prepares the cache for it."""
        self._run, key = run, key_of(name)
        with overlapping():
            cache.soon(cache.prepare)
            self._earlier = cache.get_record("history", key, list[Run]) or []
        others = [each for each in self._earlier if each != run]
        cache.put_hint("history", key, [run, *others][:_MAX_RUNS])

    @property
    def knows_function(self) -> bool:
        return any(each.parts == self._run.parts for each in self._earlier)

    @property
    def knows_run(self) -> bool:
        return self._run in self._earlier

    def reason(self, changed_inputs: Sequence[Input] = (), is_anonymous: bool = False) -> str:
        """Empty if nothing like this step has run."""
        differences = list(map(_described, changed_inputs))
        if not differences:
            # A lambda with other code, on other data, is most likely another lambda.
            alike = [
                r
                for r in self._earlier
                if (not is_anonymous or r.parts == self._run.parts or r.columns == self._run.columns)
                and not r.is_of_other_files(self._run)
            ]
            if not alike:
                return ""
            differences = min((_differences(run, self._run) for run in alike), key=len)
        more = [f"and {len(differences) - _MAX_SHOWN} more"] * (len(differences) > _MAX_SHOWN)
        return (
            ", ".join(differences[:_MAX_SHOWN] + more)
            or "an earlier run skipped rows or did not finish, or its results are gone"
        )


def _described(item: Input) -> str:
    if item.name == HASH_SEED:
        return "this process has another hash seed"
    if item.kind == "private":
        return f"{item.name} is loaded with options or credentials of its own, so it cannot be checked"
    return f"{item.kind if item.kind in ('variable', 'directory') else 'file'} {item.name} changed"


def _differences(old: Run, new: Run) -> list[str]:
    values, changes = [], []
    for name, part in new.parts.items():
        before = old.parts.get(name, part)
        if before.digest != part.digest:
            is_shown = before.shown is not None and part.shown is not None
            values += [f"{name}: {before.shown} → {part.shown}"] * is_shown
            changes += [f"{name} changed"] * (not is_shown)
    if not values and not changes:
        later, earlier = ([name for name in run.parts if not name.startswith(TYPE_OF)] for run in (new, old))
        changes = [f"{name} is new" for name in later if name not in earlier]
        changes += [f"{name} is gone" for name in earlier if name not in later]
    columns = [f"column {name!r} changed" for name, now in new.columns.items() if old.columns.get(name, now) != now]
    return values + changes + (_file_differences(old, new) or columns)


def _file_differences(old: Run, new: Run) -> list[str]:
    before, now = old.versions(), new.versions()
    added = len(now.keys() - before.keys())
    changed = sum(before.get(name, version) != version for name, version in now.items())
    total = f"{len(now):,} file{'s' * (len(now) != 1)}"
    found = [f"{added:,} of {total} {'is' if added == 1 else 'are'} new"] * bool(added)
    return found + [f"{changed:,} of {total} changed"] * bool(changed)
