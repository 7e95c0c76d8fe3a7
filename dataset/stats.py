"""What each step did."""

from dataclasses import dataclass


@dataclass(frozen=True)
class StepStats:
    """One step's rows, its input's blocks and how many were reused, the work that was left, and where that ran."""

    name: str  # such as "map(tokenize)"
    rows: int  # in the result
    blocks: int  # in the input; for a source, its files or ranges of them
    blocks_reused: int
    rows_computed: int  # input rows that the function was run on; for a source, rows that were parsed
    bytes_written: int
    seconds: float
    executor: str | None  # None if the whole step was one hit
    reason: str = ""  # why it was not reused
    fingerprint: str | None = None  # of the function; passed as `version=`, it keeps these results
    rows_skipped: int = 0  # by on_error="skip"; `ds.errors` lists them

    def explain(self) -> str:
        return self._reuse() + f"; {self.rows_skipped:,} skipped" * bool(self.rows_skipped)

    def _reuse(self) -> str:
        if self.blocks_reused == self.blocks:
            return f"{self.name}: reused"
        share = f" {self.blocks - self.blocks_reused:,} of {self.blocks:,} blocks" if self.blocks_reused else ""
        return f"{self.name}: {'recomputed' if self.reason else 'computed'}{share}, {self.reason or 'first run'}"


class Stats(tuple[StepStats, ...]):
    """The steps that made a dataset, in order. Prints as a table."""

    def __repr__(self) -> str:
        lines = [("step", "rows", "blocks reused", "rows computed", "written", "seconds", "ran on")]
        lines += [
            (
                step.name,
                f"{step.rows:,}",
                f"{step.blocks_reused:,}/{step.blocks:,}",
                f"{step.rows_computed:,}",
                f"{step.bytes_written / 1e6:,.1f} MB",
                f"{step.seconds:.2f}",
                step.executor or "-",
            )
            for step in self
        ]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return "\n".join(
            "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]) for name, *cells in lines
        )


class Explanation(str):
    """Text that a notebook or a prompt shows without quotes."""

    def __repr__(self) -> str:
        return str(self)
