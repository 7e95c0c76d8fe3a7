"""The time to fingerprint a function for the first time in a process."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from benchmarks.case import Case, Place, Run
from benchmarks.maps import count_words, make_tokenize


def make_embed() -> Any:
    nn = import_module("torch").nn
    model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(60)))  # 250 MB
    return lambda row: model(row["x"])


def hashing(module: str, make_function: Callable[[], Any], place: Place) -> Run:
    function, library = make_function(), import_module(module)
    hasher = library.fingerprint if module == "oncemap" else library.Hasher.hash

    def run() -> Callable[[], str]:
        digest = hasher(function)
        return lambda: f"stable: {digest == hasher(function)}"

    return run


def pickling(make_function: Callable[[], Any], place: Place) -> Run:
    """Of a function that can be imported, a pickle would otherwise hold only the name."""
    cloudpickle, blake3, function = import_module("cloudpickle"), import_module("blake3").blake3, make_function()
    cloudpickle.register_pickle_by_value(import_module(function.__module__))
    return lambda: blake3(cloudpickle.dumps(function)).hexdigest


def case(name: str, make_function: Callable[[], Any], goal: float) -> Case:
    modules = {"oncemap": "oncemap", "datasets": "datasets.fingerprint"}
    contenders = {library: partial(hashing, module, make_function) for library, module in modules.items()}
    if make_function is not make_embed:  # Weights are digested faster in place.
        contenders["floor: a pickle's digest"] = partial(pickling, make_function)
    return Case(f"fingerprint {name}", "small", goal, contenders)


CASES = [case("a plain function", lambda: count_words, 1), case("a tokenizer", make_tokenize, 2)]
if find_spec("torch"):
    CASES.append(case("a 250 MB model", make_embed, 2))
