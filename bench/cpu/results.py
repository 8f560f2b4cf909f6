"""A run's figures, and the tables and the chart that show them."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import median

from bench.common.report import OURS, Target, bar_chart, markdown_table, targets_table
from bench.cpu.workload import DECODING, NEW_TOKENS, OWN_HEADS, PROMPT_TOKENS, REQUESTS, SHAPE

HEADINGS = {
    "adapters": f"{REQUESTS} requests on {REQUESTS} adapters",
    "base": f"{REQUESTS} base requests",
    DECODING: "One base request, decoding",
}
# Troupe's other kinds of work, each with the kind that it varies.
VARIANTS = {
    "dora": (f"{REQUESTS} DoRA adapters, to plain ones", "adapters"),
    "own_heads": (
        f"{REQUESTS} adapters of which {len(OWN_HEADS)} have an own head, to plain ones",
        "adapters",
    ),
    "nf4": ("Decoding in NF4, to bf16", DECODING),
    "fp8": ("Decoding in FP8, to bf16", DECODING),
}


@dataclass
class Results:
    processor: str
    threads: int
    ceilings: dict[str, float]
    tolerance: float
    versions: dict[str, str] = field(default_factory=dict)
    rates: dict[str, dict[str, list[float]]] = field(default_factory=dict)  # system → kind → each round's
    failures: dict[str, str] = field(default_factory=dict)
    memory: dict[str, int] = field(default_factory=dict)  # of Troupe's worker, in bytes

    def rate(self, system: str, kind: str) -> float | None:
        rounds = self.rates.get(system, {}).get(kind)
        return median(rounds) if rounds else None

    def ratio(self, kind: str, *others: float | None) -> float | None:
        """Troupe's rate to the best of the others, if all were measured."""
        ours = self.rate(OURS, kind)
        return ours / max(filter(None, others)) if ours and all(others) else None

    def variant(self, kind: str) -> float | None:
        return self.ratio(kind, self.rate(OURS, VARIANTS[kind][1]))

    def limits(self) -> dict[str, float]:
        """Tokens a second if the base weights' products ran at the machine's peak and all else were free."""
        layers, head = SHAPE.layer_parameters(), SHAPE.vocab * SHAPE.hidden
        flops = 2 * (layers * (PROMPT_TOKENS + NEW_TOKENS - 1) + head * NEW_TOKENS) / NEW_TOKENS
        return {
            "base": self.ceilings["flops_per_second"] / flops,
            DECODING: self.ceilings["bytes_per_second"] / (2 * (layers + head)),
        }

    def targets(self) -> list[Target]:
        def beside(kind: str, *peers: str) -> float | None:
            return self.ratio(kind, *(self.rate(peer, kind) for peer in peers))

        def memory(peak: str) -> float:
            return self.memory[peak] / (1.1 * (self.memory["weights"] + self.memory["pool"]) + 200e6)

        return [
            Target("Adapters to base requests", 0.7, self.ratio("adapters", self.rate(OURS, "base"))),
            Target(
                "Adapters, to the better of llama.cpp and PEFT", 3, beside("adapters", "llama.cpp", "PEFT")
            ),
            Target("Adapters, to vLLM", 1.5, beside("adapters", "vLLM")),
            Target("Base requests, to llama.cpp", 2, beside("base", "llama.cpp")),
            Target("Decoding, to llama.cpp", 1, beside(DECODING, "llama.cpp")),
            Target(VARIANTS["nf4"][0], 1, self.variant("nf4")),
            Target(
                "Worker's peak memory, to 1.1 × (weights + pool) + 200 MB", 1, memory("peak"), at_most=True
            ),
            Target("The same, once DoRA and own heads were loaded", 1, memory("later_peak"), at_most=True),
        ]

    def markdown(self, chart: str) -> str:
        def cell(value: float | None) -> str:
            return f"{value:.0f}" if value else ""

        rates = [
            [system, *(cell(self.rate(system, kind)) for kind in HEADINGS), version]
            for system, version in self.versions.items()
        ]
        rates.append(["The machine's limit", *(cell(self.limits().get(kind)) for kind in HEADINGS), ""])
        variants = [
            [name, f"{ratio:.2f}"]
            for kind, (name, _) in VARIANTS.items()
            if kind != "nf4" and (ratio := self.variant(kind))
        ]
        blocks = [
            f"{self.processor}, {self.threads} threads. Measured ceilings: "
            f"{self.ceilings['flops_per_second'] / 1e9:.0f} GFLOP/s in fp32, "
            f"{self.ceilings['bytes_per_second'] / 1e9:.1f} GB/s of reads.\n",
            f"![Generated tokens a second, by system]({chart})\n",
            markdown_table(["Generated tokens a second", *HEADINGS.values(), "Version"], rates),
            targets_table(self.targets()),
            markdown_table(["Ratio, with no target", "Measured"], variants),
            *(f"{system} failed: {cause}\n" for system, cause in self.failures.items()),
        ]
        return "\n".join(blocks)

    def chart(self) -> str:
        groups = {
            heading: {system: rate for system in self.rates if (rate := self.rate(system, kind))}
            for kind, heading in HEADINGS.items()
        }
        return bar_chart(
            f"Generated tokens a second: SmolLM2-135M's shape, {self.threads} CPU threads", groups
        )

    def write(self, folder: Path) -> None:
        content = asdict(self) | {
            "limits": self.limits(),
            "targets": [asdict(target) for target in self.targets()],
        }
        (folder / "cpu.json").write_text(json.dumps(content, indent=1) + "\n")
        (folder / "cpu.md").write_text(self.markdown("cpu.svg"))
        (folder / "cpu.svg").write_text(self.chart())

    def write_docs(self, docs: Path) -> None:
        """Replaces the figures in docs/performance.md."""
        page = docs / "performance.md"
        before, _, after = page.read_text().split(mark := "<!-- written by bench/cpu/run --docs -->\n")
        page.write_text(f"{before}{mark}\n{self.markdown('performance/cpu.svg')}\n{mark}{after}")
        (docs / "performance").mkdir(exist_ok=True)
        self.write(docs / "performance")
        (docs / "performance" / "cpu.md").unlink()
