"""What the benchmarks measured. It is kept in their folder, so that cases can be run one by one."""

import json
from pathlib import Path
from typing import NamedTuple


class Result(NamedTuple):
    seconds: float
    process_seconds: float = 0
    peak_bytes: int = 0
    disk_bytes: int = 0
    requests: int = 0


class Measured(NamedTuple):
    """One case, with all its contenders from the same run."""

    name: str
    goal: float
    judged_by_process: bool
    results: dict[str, Result]

    def seconds(self, contender: str) -> float:
        result = self.results[contender]
        return result.process_seconds if self.judged_by_process else result.seconds

    def best(self, kind: str) -> str | None:
        """Of "oncemap", "peer" or "floor"."""
        return min((name for name in self.results if kind_of(name) == kind), key=self.seconds, default=None)

    def ratio(self, contender: str | None = None) -> float | None:
        ours, peer = contender or self.best("oncemap"), self.best("peer")
        return self.seconds(peer) / self.seconds(ours) if ours and peer else None


def kind_of(contender: str) -> str:
    return next((kind for kind in ("oncemap", "floor") if contender.startswith(kind)), "peer")


def load(folder: Path) -> dict[str, Measured]:
    path = folder / "results.json"
    saved = json.loads(path.read_text()) if path.exists() else []
    return {each[0]: Measured(*each[:3], {name: Result(*result) for name, result in each[3].items()}) for each in saved}


def save(folder: Path, measured: Measured) -> None:
    (folder / "results.json").write_text(json.dumps(list((load(folder) | {measured.name: measured}).values())))
