"""Warnings and tracebacks that point at the user's own lines."""

import sys
import warnings
from types import FrameType


def _is_ours(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith("oncemap.")


def warn(message: str) -> None:
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame is not None and _is_ours(frame):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


def hide_own_frames(error: BaseException) -> None:
    """Drops our frames above those of the user's function. An error that is all ours keeps them."""
    entry = error.__traceback__
    while entry is not None and _is_ours(entry.tb_frame):
        entry = entry.tb_next
    if entry is not None and hasattr(error, "__notes__"):
        error.__traceback__ = entry
