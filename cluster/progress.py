"""Shows how far a job is: a bar on a terminal or in a notebook, plain lines in a log."""

import sys
import time
from typing import Any

_BAR_AFTER_SECONDS = 0.3
_LINE_EVERY_SECONDS = 10.0
_LINE_FORMAT = "{desc}: {percentage:.0f}% {n_fmt}/{total_fmt}{unit} [{elapsed}<{remaining}, {rate_fmt}{postfix}]"


class Progress:
    """A quick job shows nothing, and does not pay for importing tqdm."""

    def __init__(self, label: str, total: int, unit: str, enabled: bool) -> None:
        self._style = {"desc": label, "total": total, "unit": unit, "unit_scale": True}
        self._enabled = enabled
        self._done = self._reused = 0
        self._began = self._shown_at = time.monotonic()
        self._is_interactive = sys.stderr is not None and (sys.stderr.isatty() or "ipykernel" in sys.modules)
        self._bar: Any = None

    def say(self, message: str) -> None:
        if self._enabled:
            print(message, file=sys.stderr, flush=True)

    def advance(self, amount: int = 0, reused: bool = False) -> None:
        self._done += amount
        self._reused += amount * reused
        if time.monotonic() - self._shown_at > (0.1 if self._bar else self._quiet_seconds()):
            self._show()

    def close(self) -> None:
        if time.monotonic() - self._began > (_BAR_AFTER_SECONDS if self._is_interactive else 1.0):
            self._show()
        if self._bar is not None:
            self._bar.close()

    def _quiet_seconds(self) -> float:
        return _BAR_AFTER_SECONDS if self._is_interactive else _LINE_EVERY_SECONDS

    def _show(self) -> None:
        self._shown_at = time.monotonic()
        if not self._enabled:
            return
        from tqdm import tqdm

        elapsed = self._shown_at - self._began
        postfix = f"{self._reused / max(self._done, 1):.0%} reused"
        if not self._is_interactive:
            style: dict[str, Any] = {**self._style, "postfix": postfix, "bar_format": _LINE_FORMAT}
            self.say(tqdm.format_meter(self._done, elapsed=elapsed, prefix=style.pop("desc"), **style))
            return
        if self._bar is None:
            self._bar = tqdm(smoothing=0, dynamic_ncols=True, **self._style)  # type: ignore[call-overload]
            self._bar.start_t -= elapsed
        self._bar.n = self._done
        self._bar.set_postfix_str(postfix)
