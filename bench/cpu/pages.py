"""The tables, the chart and the JSON that show a run's figures."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from statistics import median

from bench.common.report import OURS, bar_chart, markdown_table
from bench.cpu.cases import MAIN_CASES, PEERS, PREFILL, Turn
from bench.cpu.results import LIMIT, Results

CEILINGS = {
    "fp32": "GFLOP/s by fp32 FMA",
    "bf16": "GFLOP/s by `vdpbf16ps`",
    "onednn": "GFLOP/s by oneDNN in bf16",
    "reads": "GB/s of reads",
}


def with_spread(values: Sequence[float], digits: int | None = None) -> str:
    """The median, with the lowest and the highest."""
    if not any(values):
        return ""
    if digits is None:
        digits = 1 if median(values) < 100 else 0
    middle, low, high = (f"{pick(values):.{digits}f}" for pick in (median, min, max))
    return f"{middle} ({low}–{high})" if len(values) > 1 else middle


def describe(turn: Turn) -> str:
    system, case = turn
    return f"{system}, {case.heading[0].lower()}{case.heading[1:]}"


def ceilings_check(results: Results) -> str:
    share, turn = results.nearest_to_limit()
    if results.ceilings_hold:
        return f"No system passed the limit in any round. The nearest, at {share:.0%}: {describe(turn)}.\n"
    return f"**A ceiling is too low.** One round came to {share:.0%} of the limit: {describe(turn)}.\n"


def markdown(results: Results, chart: str) -> str:
    rates = [
        [system, *cells, results.versions.get(system, "")]
        for system in (OURS, *PEERS, LIMIT)
        if any(cells := [with_spread(results.rates((system, case))) for case in MAIN_CASES])
    ]
    ratios = [
        [
            ratio.name,
            "" if ratio.bound is None else f"{'≤' if ratio.at_most else '≥'} {ratio.bound:g}",
            with_spread(ratio.rounds, 2),
            ratio.verdict,
        ]
        for ratio in results.table()
    ]
    ceilings = [
        with_spread([vars(each.ceilings)[name] / 1e9 for each in results.rounds]) for name in CEILINGS
    ]
    settings = [[describe(turn), f"`{' '.join(words)}`"] for turn, words in results.settings.items()]
    blocks = [
        f"{results.processor}, {results.threads} threads, {len(results.rounds)} rounds.\n",
        f"![Generated tokens a second, by system]({chart})\n",
        markdown_table(["Tokens a second", *(case.heading for case in MAIN_CASES), "Version"], rates),
        markdown_table(["Ratio", "Target", "Measured", "Result"], ratios),
        markdown_table(list(CEILINGS.values()), [[cell or "none" for cell in ceilings]]),
        ceilings_check(results),
        *([markdown_table(["Peer and case", "Settings"], settings)] if settings else []),
        *(f"Dropped: {describe(turn)}: {cause}\n" for turn, cause in results.failures.items()),
    ]
    return "\n".join(blocks)


def chart(results: Results) -> str:
    # Prompt tokens would need another scale.
    groups = {
        case.heading: {
            system: median(rates)
            for system in (OURS, *PEERS, LIMIT)
            if (rates := results.rates((system, case)))
        }
        for case in MAIN_CASES
        if case != PREFILL
    }
    return bar_chart(
        f"Generated tokens a second: {results.size.title}, {results.threads} CPU threads", groups
    )


def key(turn: Turn) -> str:
    return f"{turn[0]}, {turn[1].name}"


def as_json(results: Results) -> str:
    content = {
        "shape": asdict(results.size.shape),
        "processor": results.processor,
        "threads": results.threads,
        "tolerance": results.tolerance,
        "versions": results.versions,
        "settings": {key(turn): " ".join(words) for turn, words in results.settings.items()},
        "failures": {key(turn): cause for turn, cause in results.failures.items()},
        "memory": results.memory,
        "rounds": [
            {
                "ceilings": asdict(each.ceilings),
                "rates": {key(turn): round(rate, 2) for turn, rate in each.rates.items()},
            }
            for each in results.rounds
        ],
    }
    return json.dumps(content, indent=1) + "\n"


def write_data(results: Results, folder: Path) -> Path:
    """Returns the chart's path."""
    path = folder / f"cpu-{results.size.name}.svg"
    path.write_text(chart(results))
    path.with_suffix(".json").write_text(as_json(results))
    return path


def write(results: Results, folder: Path) -> None:
    path = write_data(results, folder)
    path.with_suffix(".md").write_text(markdown(results, path.name))


def write_docs(results: Results, docs: Path) -> None:
    """Replaces this shape's figures in docs/performance.md."""
    page, mark = (
        docs / "performance.md",
        f"<!-- written by bench/cpu/run --shapes {results.size.name} --docs -->\n",
    )
    before, _, after = page.read_text().split(mark)
    path = write_data(results, docs / "performance")
    page.write_text(f"{before}{mark}\n{markdown(results, str(path.relative_to(docs)))}\n{mark}{after}")
