"""The user's function: studied on the driver, and loaded on a worker."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from glob import has_magic
from types import MethodType
from typing import TYPE_CHECKING, Any, NamedTuple

from oncemap.adapters import Scanner
from oncemap.cache.digest import digest_stream, key_of
from oncemap.cache.fingerprint import Fingerprint, Part, examine
from oncemap.cache.fingerprint.hidden_state import Tripwire, find_hidden_state
from oncemap.cache.fingerprint.origins import PYTHON, library_version, places_of_own_packages
from oncemap.cache.fingerprint.scans import local_files_behind
from oncemap.cache.inputs import observe
from oncemap.cache.storage import FileVersion, Storage, locate, public_url
from oncemap.cache.watch import Watcher
from oncemap.settings import Settings
from oncemap.steps import randomness
from oncemap.steps.calls import Transformed

if TYPE_CHECKING:
    from oncemap.cache.snapshot import Sandbox

_LOOKING_AROUND = frozenset(
    """environ getenv expandvars exists lexists isfile isdir islink is_file is_dir is_symlink access getsize stat lstat
    glob iglob rglob abspath absolute realpath resolve getcwd cwd readlink""".split()  # noqa: SIM905
)
_THREADING = ("threading", "concurrent", "asyncio", "multiprocessing", "joblib")
_READER = re.compile(r"[\w.]+\.(\w*(read|load)(?!s$)\w*|scan_\w+|open\w*|memory_map|input_stream|info|dataset)")
_FINDING_DATA = ("importlib.resources", "importlib_resources", "pkgutil.", "pkg_resources")
_MAX_PATH_LENGTH = 1024


def name_of(function: Any) -> str:
    while isinstance(function, partial):
        function = function.func
    function = function.kind if isinstance(function, Model) else function
    return str(getattr(function, "__name__", None) or type(function).__name__)


@dataclass(frozen=True)
class Model:
    """A class in the place of a function. Each worker makes one instance, and calls that."""

    kind: type
    args: Sequence[Any]
    kwargs: Mapping[str, Any]

    def __fingerprint__(self) -> tuple[object, ...]:
        return self.kind, tuple(self.args), sorted(self.kwargs.items())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError("Only an instance is called.")


def is_model(function: Any) -> bool:
    return isinstance(function, type) and any("__call__" in vars(base) for base in function.__mro__)


def _with_instance(function: Any, make: Callable[[Model], Any]) -> Any:
    if isinstance(function, Model):
        return make(function)
    if isinstance(function, Transformed):
        return Transformed(_with_instance(function.function, make), function.transform)
    is_wrapped = type(function) is partial and isinstance(function.func, Model | Transformed)
    return partial(_with_instance(function.func, make), **function.keywords) if is_wrapped else function


class StudiedFunction:
    """A function with its arguments, as it is at this moment."""

    def __init__(
        self,
        function: Any,
        keywords: Mapping[str, Any],
        pinned_code: Callable[[Fingerprint], str | None],
        depends_on: Any,
        settings: Settings,
        random_states: Mapping[str, str] | None = None,
    ) -> None:
        if not callable(function):
            raise TypeError(f"The function must be callable, but is of type {type(function).__name__}.")
        self.name = name_of(function)
        self._function = partial(function, **keywords) if keywords else function
        own = examine(function, self.name)
        version = pinned_code(own)
        models: list[Model] = []
        # For reading its code. Nothing is known of an instance's attributes.
        self.callable = _with_instance(
            self._function,
            lambda model: models.append(model) or MethodType(model.kind.__call__, object()),  # type: ignore[func-returns-value]
        )
        for model in models:
            with suppress(TypeError):
                own.instances.append((self.name, object.__new__(model.kind)))
        self.fingerprint = own.digest if version is None else str(version)
        pinned = "version or text" if self.name == "<lambda>" else "version"
        self.parts = dict(own.parts) if version is None else {pinned: Part(key_of(version))}
        self.found = own
        self._extras: list[Any] = []
        self._frozen: tuple[ShippedFunction, list[type]] | None = None
        identities = [self.fingerprint]
        for name in sorted(keywords):
            identities.append(self._include(keywords[name], f"fn_kwargs[{name!r}]", name))
        for model in models if version is not None else ():
            identities.append(self._include(model.__fingerprint__()[1:], "the constructor's arguments"))
        if version is not None and isinstance(function, Transformed):
            identities.append(self._include(function.transform, "the dataset's transform"))
        if version is not None and isinstance(function, Scanner):
            identities.append(self._include(function.state, "initial_state"))
        # Passing an argument by keyword makes the parameter's name matter.
        if keywords and version is None:
            identities.append(examine((function, sorted(keywords)), self.name).digest)
        listed = depends_on if isinstance(depends_on, list | tuple) else [] if depends_on is None else [depends_on]
        for position, dependency in enumerate(listed):
            content = _content_of(dependency, settings)
            identities.append(self._include(dependency if content is None else content, f"depends_on[{position}]"))
            if isinstance(dependency, type(os)):
                self._extras.append(dependency)
        if scanned := [path for _, instance in own.instances for path in local_files_behind(instance)]:
            # Not by content: a function may need very little of a very large table.
            versions = key_of([observe("listing", path).digest for path in scanned])
            identities.append(self._include(versions, "a file that it scans"))
        if any(name.startswith(_FINDING_DATA) for name in own.library_names):
            # The record names the file that was read, which another checkout's run would find unchanged.
            homes = {each.__globals__.get("__package__") or "" for each in own.functions}
            modules = {name.removeprefix("module ") for name in own.parts if name.startswith("module ")}
            if places := places_of_own_packages(own.words | homes | modules):
                identities.append(self._include(key_of(places), "the folder of a package"))
        if random_states is None:
            random_states = randomness.take_states(own, self.name, bool(models)) if version is None else {}
        self.random_states = random_states
        self.parts |= {f"the state of {name}": Part(digest) for name, digest in random_states.items()}
        self.key = key_of(identities, random_states)
        self.state = find_hidden_state(own)
        self.words, self.has_mutables = own.words, bool(own.mutables)

    def __getstate__(self) -> dict[str, Any]:
        """What a step needs to run the snapshot. Another process has no use for the program's own objects."""
        kept = ("name", "fingerprint", "key", "parts", "random_states", "words", "has_mutables")
        return {name: vars(self)[name] for name in kept} | {"_frozen": self._frozen and (self._frozen[0], [])}

    def _include(self, value: Any, label: str, shown_as: str | None = None) -> str:
        other = examine(value, label)
        self.found.absorb(other)
        name = shown_as or label
        self.parts |= {part: digest for part, digest in other.parts.items() if part != label}
        self.parts[name] = Part.of(name, other.parts.get(label, Part("")).digest, value)
        return other.digest

    @property
    def is_positional(self) -> bool:
        names = self.found.library_names
        return bool(randomness.generators_used(names)) or randomness.uses_fresh_entropy(names)

    @property
    def is_frozen(self) -> bool:
        return self._frozen is not None

    def freeze(self, guards_state: bool) -> None:
        """Keeps the snapshot, for a step that runs later."""
        self._frozen = self.ship(guards_state)

    def shipped_as(self, wrap: Callable[["ShippedFunction"], "ShippedFunction"]) -> "StudiedFunction":
        twin = object.__new__(type(self))
        shipped, classes = self.ship(guards_state=False)
        vars(twin).update(vars(self), _frozen=(wrap(shipped), classes))
        return twin

    def ship(self, guards_state: bool) -> tuple["ShippedFunction", list[type]]:
        """The frozen copy, and the user's classes that it has copies of."""
        from oncemap.cache.snapshot import take_snapshot

        if self._frozen is not None:
            return replace(self._frozen[0], guards_state=guards_state), self._frozen[1]
        found = self.found
        last_names = {word for name in found.library_names for word in name.split(".")}
        paths = [path for path in found.paths if 0 < len(path) < _MAX_PATH_LENGTH and "\0" not in path]
        cargo = _Cargo(
            self._function,
            [*found.indirect, *self._extras],
            self.state.memoising,
            sorted(paths),
            not _LOOKING_AROUND.isdisjoint(found.words | last_names),
            not last_names.isdisjoint(_THREADING),
            found.mutables,
            self.state.changed,
        )
        payload, classes = take_snapshot(cargo, self.name, self._function, found.introspects)
        readers = [
            n
            for n in sorted(found.library_names)
            if _READER.fullmatch(n) and library_version(n.partition(".")[0]) != PYTHON
        ]
        generators = randomness.generators_used(found.library_names)
        return ShippedFunction(
            payload,
            found.libraries,
            generators,
            guards_state,
            tuple(n for n in readers if not n.startswith("oncemap.")),
        ), classes


class _Cargo(NamedTuple):
    function: Any
    indirect: list[Any]
    memoising: list[Any]
    named_files: list[str]
    looks_around: bool
    uses_threads: bool
    mutables: list[tuple[str, Any]]
    expected_changes: list[str]


class LoadedFunction(NamedTuple):
    call: Any
    sandbox: "Sandbox"
    tripwire: Tripwire
    expected_changes: list[str] | None = None  # if a model is yet to be made, and its state to be watched
    is_built: bool = False

    def built(self) -> "LoadedFunction":
        """Where the function would be called: what a model reads as it is made decides all its results."""
        if self.is_built:
            return self
        instances: list[Any] = []

        def make(model: Model) -> Any:
            instances.append(model.kind(*model.args, **model.kwargs))
            self.sandbox.watcher.keep_inputs()
            return instances[-1]

        call, tripwire = _with_instance(self.call, make), self.tripwire
        if instances and self.expected_changes is not None:
            members = getattr(instances[0], "__dict__", {}).items()
            # Its constructor may well have changed what the function captures.
            tripwire = Tripwire([each for each in members if type(each[1]) in (list, set, dict)], self.expected_changes)
        return self._replace(call=call, tripwire=tripwire, is_built=True)


class UnseenStateError(Exception):
    """The function changed these captured objects, in a way that its code did not show."""

    def __str__(self) -> str:
        return (
            f"The function changes {', '.join(self.args)} as it runs. Pass stateful=True if later rows depend on "
            "that, and stateful=False if they do not."
        )


@dataclass(frozen=True)
class ShippedFunction:
    payload: bytes
    libraries: Mapping[str, str]
    generators: tuple[str, ...]
    guards_state: bool
    readers: tuple[str, ...]

    @property
    def uses_libraries(self) -> bool:
        return not set(self.libraries.values()) <= {PYTHON}

    def load(self) -> LoadedFunction:
        from oncemap.cache.snapshot import load_snapshot

        self._check_libraries()
        early = Watcher()
        early.readers = self.readers
        # A reader that the function has imported by name is bound as it loads.
        with early.spying():
            cargo, sandbox = load_snapshot(self.payload)
        sandbox.keep_alive = cargo.indirect
        watcher = sandbox.watcher
        watcher.memoising, watcher.named_files = frozenset(cargo.memoising), cargo.named_files
        watcher.looks_around, watcher.uses_threads, watcher.readers = (
            cargo.looks_around,
            cargo.uses_threads,
            self.readers,
        )
        return LoadedFunction(
            cargo.function,
            sandbox,
            Tripwire(cargo.mutables * self.guards_state, cargo.expected_changes),
            cargo.expected_changes if self.guards_state else None,
        )

    def _check_libraries(self) -> None:
        for module, expected in self.libraries.items():
            if (found := library_version(module)) != expected:
                raise RuntimeError(
                    f"The function uses {module}, of which the driver has {expected} but a worker has "
                    f"{found or 'none'}. Its results could differ, so none were stored. Install the same versions."
                )


def _content_of(dependency: Any, settings: Settings) -> object | None:
    """What identifies the files that a path, a glob or a URL names. None if it is just a value."""
    if not isinstance(dependency, str | os.PathLike):
        return None
    storage, url = locate(dependency, settings.storage_options)
    is_local = not storage.is_remote
    if is_local and not (dependency and (os.path.exists(url) or has_magic(url))):
        return None
    files = storage.find(url)
    if not files and not is_local:
        raise FileNotFoundError(f"depends_on: there is no file at {public_url(url)}.")
    listed = [(public_url(file.url.removeprefix(url)), _digest(storage, file, settings)) for file in files]
    return listed or None


def _digest(storage: Storage, file: FileVersion, settings: Settings) -> str:
    if storage.is_remote and not file.is_unversioned:
        return file.stamp
    digest = settings.cache.get_record("sources", file.identity, str)
    if digest is None:
        with storage.open(file) as opened:
            digest = digest_stream(opened)
        settings.cache.put_record("sources", file.identity, digest)
    return digest
