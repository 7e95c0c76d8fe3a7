"""Writes <release>.tar.gz, with what the oncemap that it imports stores.

Keys hold Python's minor version, so run it with each supported one. Later runs only add to the archive's cache.

    git archive COMMIT --prefix=source/ | tar -x -C "$scratch"
    uv pip install --no-deps --target "$scratch/release" "$scratch/source"
    PYTHONPATH="$scratch/release" python tests/formats/make.py

With the argument `paged` or `forerunners`, it writes <release>-<argument>.tar.gz, a cache that has such records.

0.1.0 is commit 379895d, 0.2.0 is e723f0e, and 0.3.0 is a9ab60f. Never remake an archive to make a test pass: users
have those files too.
"""

import json
import os
import socket
import sys
import tempfile
from contextlib import chdir, suppress
from pathlib import Path

import recipes

import oncemap

RELEASE = oncemap.__version__


def hide_this_machine():
    """Run notes name it."""
    socket.gethostname = lambda: "fixture"
    with suppress(ImportError):
        from oncemap.cache import processes

        processes._machine = lambda: "fixture"


def write_cache(folder):
    oncemap.configure(cache=folder / "cache")
    recipes.steps()
    with open(folder / "pythons.txt", "a") as file:
        print(f"{sys.version_info.major}.{sys.version_info.minor}", file=file)


def write_tier(folder):
    import fsspec

    os.environ["XDG_CACHE_HOME"] = str(folder / "xdg")
    oncemap.configure(cache="memory://bucket")
    recipes.batches_from_a_bucket()
    fsspec.filesystem("memory").get("/bucket", str(folder / "bucket"), recursive=True)


def write_states(folder):
    recorded = {}
    for name in recipes.LOADERS:
        loaders = recipes.loaders(name)
        running = list(map(iter, loaders))
        before = [recipes.numbers_in(batches, 2) for batches in running]
        state = loaders[0].state_dict()
        recorded[name] = {"before": before, "state": state, "after": list(map(recipes.numbers_in, running))}
    (folder / "loaders.json").write_text(json.dumps(recorded))


def main():
    hide_this_machine()
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        folder = Path(scratch, "fixture")
        os.environ.update(recipes.VARIABLES, XDG_CACHE_HOME=f"{scratch}/xdg")
        oncemap.configure(cache=f"{scratch}/cache", executor="inline")
        recipes.write_inputs()
        if recipes.archive_of(RELEASE).exists():
            recipes.unpack(RELEASE, folder)
        else:
            recipes.write_outputs(folder / "outputs")
            if hasattr(oncemap.Dataset, "loader"):
                write_states(folder)
                write_tier(folder)
        write_cache(folder)
        recipes.pack(folder, RELEASE)


def make_cache(name):
    hide_this_machine()
    with tempfile.TemporaryDirectory() as scratch:
        oncemap.configure(cache=scratch, executor="inline")
        {"paged": recipes.paged, "forerunners": lambda: recipes.counted_files(9)}[name]()
        recipes.pack(Path(scratch), f"{RELEASE}-{name}")


if __name__ == "__main__":
    make_cache(sys.argv[1]) if sys.argv[1:] else main()
