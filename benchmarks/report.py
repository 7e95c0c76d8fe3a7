"""Prints what was measured, the worst ratio first, and draws the README's chart. Run as a module."""

import argparse
from collections.abc import Iterable
from pathlib import Path

from benchmarks.results import Measured, kind_of, load

CHARTED = ["per-row map", "per-row filter", "batched map", "load JSON Lines", "shuffled token batches", "tokenize"]
COLOURS = {"oncemap": "#d9480f", "datasets": "#495057", "Daft": "#868e96", "Ray Data": "#adb5bd", "Grain": "#5c7cfa"}


def print_cases(cases: Iterable[Measured]) -> None:
    print("| Case | Ratio | Defaults | Goal | oncemap, s | Best peer | Peer, s | Floor, s | Memory | Disk | Requests |")
    print("|---|--:|--:|--:|--:|---|--:|--:|--:|--:|--:|")
    for case in cases:
        ours, peer, floor = case.best("oncemap"), case.best("peer"), case.best("floor")
        assert ours and peer
        default = min((name for name in case.results if "default" in name), key=case.seconds, default=None)
        mine, theirs = case.results[ours], case.results[peer]
        cells = [
            *(case.name, f"{case.ratio():.1f}x", f"{case.ratio(default):.1f}x" if default else "", f"{case.goal:g}x"),
            *(
                f"{case.seconds(ours):.3g}",
                peer,
                f"{case.seconds(peer):.3g}",
                f"{case.seconds(floor):.3g}" if floor else "",
            ),
            f"{mine.peak_bytes / 1e6:,.0f} / {theirs.peak_bytes / 1e6:,.0f}",
            f"{mine.disk_bytes / 1e6:,.0f} / {theirs.disk_bytes / 1e6:,.0f}",
            f"{mine.requests:,} / {theirs.requests:,}" if theirs.requests else "",
        ]
        print(f"| {' | '.join(cells)} |")


def print_methods(cases: Iterable[Measured]) -> None:
    by_method: dict[str, dict[str, Measured]] = {}
    for case in cases:
        method, size = case.name.removeprefix("method: ").split(" @ ")
        by_method.setdefault(method, {})[size] = case
    print("| Method | Peer | Small, ms | Ratio | Large, ms | Ratio |\n|---|---|--:|--:|--:|--:|")
    for method, sizes in by_method.items():
        cells = [
            f"{case.seconds('oncemap') * 1e3:,.1f} | {case.ratio():.1f}x" if (case := sizes.get(size)) else " | "
            for size in ("small", "large")
        ]
        print(f"| {method} | {next(iter(sizes.values())).best('peer')} | {' | '.join(cells)} |")


def draw(cases: dict[str, Measured], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "oncemap", "font.size": 9})
    figure = Figure((9, 3.2), layout="constrained")
    figure.suptitle("Seconds on two cores; shorter is better. Each peer has its best settings.")
    for axes, name in zip(figure.subplots(2, 3).flat, CHARTED, strict=True):
        case, best = cases[name], dict[str, float]()
        for contender in sorted(case.results, key=case.seconds):
            if kind_of(contender) != "floor":
                best.setdefault(contender.partition(":")[0], case.seconds(contender))
        bars = axes.barh(list(best), list(best.values()), color=[COLOURS[library] for library in best])
        axes.bar_label(bars, fmt="%.3g", padding=3)
        axes.set(title=name, xticks=[], xlim=(0, 1.2 * max(best.values())), ylim=(3.6, -0.6))
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("build/benchmarks"))
    parser.add_argument("--chart", type=Path, help="where to draw it")
    options = parser.parse_args()
    cases = load(options.folder)
    ordered = sorted((case for case in cases.values() if case.ratio()), key=lambda case: case.ratio() or 0)
    print_cases(case for case in ordered if not case.name.startswith("method: "))
    print()
    print_methods(case for case in ordered if case.name.startswith("method: "))
    if options.chart:
        draw(cases, options.chart)


if __name__ == "__main__":
    main()
