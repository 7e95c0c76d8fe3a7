"""Warnings and tracebacks that point at the user's own lines."""

import os
import sys
import warnings
from collections import Counter
from types import FrameType

_calls: Counter[str] = Counter()


def _is_ours(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith("oncemap.")


def warn(message: str) -> None:
    warnings.warn(message, stacklevel=_users_frame()[1] - 1)


def unique_caller() -> str:
    """The user's line, and how often it has asked. Processes that run one program get the same answers."""
    frame, _ = _users_frame()
    place = f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}" if frame else ""
    _calls[place] += 1
    return f"{place}:{_calls[place]}"


def _users_frame() -> tuple[FrameType | None, int]:
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame is not None and _is_ours(frame):
        frame, level = frame.f_back, level + 1
    return frame, level


def hide_own_frames(error: BaseException) -> None:
    """Drops our frames above those of the user's function. An error that is all ours keeps them."""
    entry = error.__traceback__
    while entry is not None and _is_ours(entry.tb_frame):
        entry = entry.tb_next
    if entry is not None and hasattr(error, "__notes__"):
        error.__traceback__ = entry
