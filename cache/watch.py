"""Notices the files and environment variables that a user's function reads while it runs."""

import os
import re
import sys
import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, wraps
from glob import has_magic
from inspect import isroutine
from pkgutil import resolve_name
from types import CodeType, FrameType, ModuleType
from typing import Any
from urllib.parse import unquote, urlsplit
from weakref import WeakSet

from oncemap.cache.fingerprint.origins import is_library_file
from oncemap.cache.inputs import ALL_NAMES, Input, InputKind, observe
from oncemap.cache.storage import public_url

# The name under which the globals of a snapshot's functions hold their watcher.
WATCHER_GLOBAL = "__oncemap_watcher__"

_EVENTS: dict[str, InputKind] = {
    "open": "file",
    "sqlite3.connect": "file",
    "os.listdir": "folder",
    "os.scandir": "folder",
}
_DEVICE = re.compile("/proc/|/sys/|/dev/(?!shm/)")
_GLOB = re.compile(r"(?:(?P<folder>[^*?\[\n]*/).{0,255}|[\w.=*?\[\]/-]{0,255})(?:\*|\.\w+)")
_NOT_FILE_NAMES = ("", ":memory:")
_WRITING = os.O_WRONLY | os.O_TRUNC | os.O_EXCL
# What these open is not data: modules, and source lines for warnings.
_MACHINERY = re.compile(
    r"(importlib\._bootstrap|_frozen_importlib)(_external)?|zipimport|warnings|traceback|inspect|oncemap\.cache\..*"
)
# These call the user's function. The frames above them are the program's.
_CALLERS = ("oncemap.steps.", "oncemap.sources.generator")
# These look at a variable or a file's status on their caller's behalf.
_GO_BETWEENS = ("os", "posixpath", "genericpath", "glob", "pathlib", "collections.abc", "_collections_abc")

_running: dict[int, "Watcher"] = {}  # by thread
_started_by_functions = WeakSet[threading.Thread]()
_patching = threading.RLock()
_spy_users = Counter[tuple[Any, str]]()  # by owner and attribute
_originals: dict[tuple[Any, str], Any] = {}


class Watcher:
    """Belongs to one copy of a function."""

    def __init__(self) -> None:
        self.memoising: Collection[CodeType] = ()
        self.named_files: Collection[str] = ()
        self.looks_around = self.uses_threads = False
        self.readers: Collection[str] = ()  # library functions, such as "cv2.imread", that may open a file unseen
        self._seen: dict[tuple[InputKind, str], Input] = {}
        # What a memoising function read also decides later calls, which read nothing.
        self._lasting: dict[tuple[InputKind, str], Input] = {}
        self._taken: dict[tuple[InputKind, str], Input] | None = None  # once `keep_all_inputs` was called
        self._written: set[str] = set()
        self._replaced: set[str] = set()  # Nothing is left of what these held before.
        self._outer: Watcher | None = None  # of a function that runs this one through a dataset of its own
        self._named: list[Input] | None = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        _install_audit_hook()
        if self.uses_threads:
            _note_threads()
        if self._named is None:
            # Compiled code opens files unseen, so a file that the code names counts as read.
            self._named = [observe("file", name) for name in self.named_files if os.path.isfile(name)]
        thread = threading.get_ident()
        with ExitStack() as stack:
            if self.looks_around or self.readers:
                stack.enter_context(self.spying())
            outer = self._outer = _running.get(thread)
            _running[thread] = self
            try:
                yield
            finally:
                del _running[thread]
                if outer is not None:
                    _running[thread] = outer

    @contextmanager
    def spying(self) -> Iterator[None]:
        environment = type(os.environ)
        spies: list[tuple[Any, str, InputKind, int | str]] = (
            [
                (os, "stat", "status", 0),
                (os, "lstat", "status", 0),
                (os, "access", "status", 0),
                (os, "readlink", "link", 0),
                (os, "getcwd", "directory", "."),
                (environment, "__getitem__", "variable", 1),
                (environment, "__iter__", "variable", ALL_NAMES),
            ]
            if self.looks_around
            else []
        )
        for reader in self.readers:
            module, _, name = reader.rpartition(".")
            with suppress(ImportError, AttributeError, ValueError):
                if isinstance(owner := resolve_name(module), ModuleType) and isroutine(getattr(owner, name)):
                    spies.append((owner, name, "file", 0))
        with ExitStack() as stack:
            for spy in spies:
                stack.enter_context(_spying(*spy))
            yield

    def keep_inputs(self) -> None:
        """What was read so far decides all later calls, as a model's files do."""
        self._lasting |= self._seen

    def keep_all_inputs(self) -> None:
        """Like `keep_inputs`, also for those that were taken since it was last called."""
        self._lasting, self._taken = self._lasting | (self._taken or {}), {}

    def take_inputs(self) -> list[Input]:
        """What the calls since the last take depend on."""
        named = {(item.kind, item.name): item for item in self._named or ()}
        found = {**named, **self._lasting, **self._seen}
        if self._taken is not None:
            self._taken |= self._seen
        self._seen = {}
        # A file that the function writes is its log or its scratch space, unless it was read first.
        return [
            item
            for key, item in found.items()
            if not (item.name in self._written and (item.kind == "status" or named.get(key) is item))
        ]

    def note(self, kind: InputKind, name: str, lasting: bool, flags: int = 0) -> None:
        """`flags` are those that a file is opened with."""
        if self._outer is not None:
            self._outer.note(kind, name, lasting, flags)
        if kind != "variable":
            if name in _NOT_FILE_NAMES or _DEVICE.match(name) or is_library_file(name):
                return
            is_replaced = flags & os.O_TRUNC or (flags & os.O_EXCL and not _exists(name))
            name = _portable(name)
            if is_replaced:
                self._replaced.add(name)
            if flags & _WRITING:
                self._written.add(name)
            if flags & _WRITING or name in self._replaced:
                return
        key = (kind, name)
        if key not in self._seen:
            self._seen[key] = observe(kind, name)
        if lasting:
            self._lasting[key] = self._seen[key]


def note_listing(pattern: str, is_file: bool = False, has_options: bool = False) -> None:
    """For a function that loads a dataset, whose files are not opened through Python."""
    if _running:
        # A record holds no credentials, so a later run could not look again.
        is_private = "://" in pattern and (has_options or public_url(pattern) != pattern)
        kind: InputKind = "private" if is_private else "file" if is_file else "listing"
        _tell(_stack_from(sys._getframe(1)), kind, public_url(pattern))


def _portable(path: str) -> str:
    home = os.path.expanduser("~/")
    return "~/" + path.removeprefix(home) if path.startswith(home) else path


def _report(frame: FrameType, kind: InputKind, name: Any, flags: int = 0) -> None:
    if isinstance(name, str | bytes | os.PathLike):
        stack = _stack_from(frame)
        # pkgutil has a module's loader read its data.
        stack = stack[1:] if [each.f_code.co_name for each in stack[:2]] == ["get_data"] * 2 else stack
        if not any(_MACHINERY.fullmatch(module) and module != __name__ for module in map(_module_of, stack)):
            _tell(stack, kind, os.fsdecode(name), flags)


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _stack_from(frame: FrameType | None) -> list[FrameType]:
    stack = []
    while frame is not None and not _module_of(frame).startswith(_CALLERS):
        stack.append(frame)
        frame = frame.f_back
    return stack


def _watchers_of(stack: list[FrameType]) -> list[Watcher]:
    watchers = [_running.get(threading.get_ident()), *(frame.f_globals.get(WATCHER_GLOBAL) for frame in stack)]
    if watcher := next(filter(None, watchers), None):
        return [watcher]
    # A pool's thread may outlive the function that started it, and serve the next.
    return list(_running.values()) if threading.current_thread() in _started_by_functions else []


def _tell(stack: list[FrameType], kind: InputKind, name: str, flags: int = 0) -> None:
    for watcher in _watchers_of(stack):
        callers = [frame.f_code for frame in stack]
        lasting = any(code in watcher.memoising or code.co_filename.endswith("linecache.py") for code in callers)
        watcher.note(kind, name, lasting, flags)


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if _running and (kind := _EVENTS.get(event)):
        name = "." if arguments[0] is None else arguments[0]
        if event == "sqlite3.connect":
            # The name may be a URI, and the latest commits may still be in the log beside the file.
            name = unquote(urlsplit(name).path) if str(name).startswith("file:") else os.fsdecode(name)
            _report(sys._getframe(1), kind, f"{name}-wal")
        _report(sys._getframe(1), kind, name, flags=arguments[2] if event == "open" else 0)


@cache
def _install_audit_hook() -> None:
    sys.addaudithook(_audit)


@contextmanager
def _spying(owner: Any, attribute: str, kind: InputKind, argument: int | str) -> Iterator[None]:
    """Functions that run at the same time share a spy, and the last to end takes it away."""
    place = (owner, attribute)
    with _patching:
        if not _spy_users[place]:
            _originals[place] = getattr(owner, attribute)
            setattr(owner, attribute, _spy_on(_originals[place], kind, argument))
        _spy_users[place] += 1
    try:
        yield
    finally:
        with _patching:
            _spy_users[place] -= 1
            if not _spy_users[place]:
                setattr(owner, attribute, _originals.pop(place))


def _spy_on(original: Callable[..., Any], kind: InputKind, argument: int | str) -> Callable[..., Any]:
    """Python has no audit event for these. Only user code counts: libraries read many for their own ends.

    `argument` is the position of the name among the call's arguments, or the name itself.
    """

    @wraps(original)
    def spy(*args: Any, **kwargs: Any) -> Any:
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and _is_go_between(_module_of(frame)):
            frame = frame.f_back
        if frame is not None and WATCHER_GLOBAL in frame.f_globals:
            for name in [argument] if isinstance(argument, str) else args[argument : argument + 1] or kwargs.values():
                for seen in _named_in(name) if kind == "file" else [(kind, name)]:
                    _report(frame, *seen)
        return original(*args, **kwargs)

    return spy


def _named_in(given: Any) -> Iterator[tuple[InputKind, Any]]:
    """What a reader gets may also be the content, or a model's name on a hub."""
    is_list = isinstance(given, list | tuple) and all(isinstance(each, str | os.PathLike) for each in given)
    for name in given if is_list else [given]:
        if not isinstance(name, str | os.PathLike):
            continue
        path = os.path.expanduser(os.fsdecode(name).removeprefix("file://"))
        if _exists(path):
            yield "listing" if os.path.isdir(path) else "file", path
        elif has_magic(path) and (glob := _GLOB.fullmatch(path)) and _exists(glob["folder"] or "."):
            yield "listing", path


@cache
def _note_threads() -> None:
    """A pool may be given a library's function, and then has none of the user's code on its stack."""
    original: Any = threading.Thread.start

    def start(thread: threading.Thread) -> None:
        stack = _stack_from(sys._getframe(1))
        if _running and _watchers_of(stack) and not any(_module_of(frame).startswith("oncemap.") for frame in stack):
            _started_by_functions.add(thread)
        original(thread)

    threading.Thread.start = start  # type: ignore[method-assign, assignment]


def _exists(name: Any) -> bool:
    with suppress(ValueError):
        return os.access(name, os.F_OK)
    return False


def _is_go_between(module: str) -> bool:
    return module in _GO_BETWEENS or module.startswith("pathlib.")
