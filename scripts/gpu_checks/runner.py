"""Runs checks in order, each within its own limit and all within a deadline, and records each as it ends."""

import json
import math
import os
import re
import signal
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path

from .processes import adopt_orphans, end_descendants, reap_orphans

SKIPPED_STATUS = 77
GRACE = 3  # seconds for an interrupted check to print what it has found
LEAST_SHARE = 0.2  # of its limit; a check with less time than that makes way for shorter ones
KEPT_BYTES = 256 << 10  # of each end of a check's output


@dataclass(frozen=True)
class Check:
    """A command that fails by its status, and tells of a skip as pytest does: a line begins with SKIPPED."""

    name: str
    about: str
    command: Sequence[str]
    limit: float  # seconds, after which it has hung
    env: Mapping[str, str] = field(default_factory=dict)
    lacks: str = ""  # why it can't run here
    is_gate: bool = False  # if it is skipped, so are all that follow it


class Verdict(Enum):
    PASSED = "passed"
    FAILED = "FAILED"
    SKIPPED = "skipped"
    CUT_SHORT = "cut short"
    NOT_RUN = "not run"


@dataclass(frozen=True)
class Outcome:
    verdict: Verdict
    note: str = ""
    seconds: float = 0


def judge(status: int, output: str) -> Outcome:
    """Catch2's status counts its failures, so 77 alone is not a skip."""
    skips = re.findall(r"^SKIPPED:? *(.*)", output, re.MULTILINE)
    if skips and status in (0, SKIPPED_STATUS):
        passes = re.findall(r"\d+ passed", output)[-1:]
        return Outcome(Verdict.SKIPPED, "; ".join([*skips, *passes]))
    if status == 0:
        return Outcome(Verdict.PASSED)
    return Outcome(Verdict.FAILED, f"status {status}" if status > 0 else f"signal {-status}")


class Runner:
    """Writes checks.md, checks.json and checks.log in `out`. It owns the process's signals and children."""

    def __init__(self, checks: Sequence[Check], out: Path, seconds: float = math.inf) -> None:
        self.checks = checks
        self.out = out
        self.log = out / "checks.log"
        self.deadline = time.monotonic() + seconds
        self.outcomes = {check.name: Outcome(Verdict.NOT_RUN) for check in checks}
        self.stopped_by: signal.Signals | None = None
        out.mkdir(parents=True, exist_ok=True)
        self.log.write_text("")
        adopt_orphans()
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, self._stop)

    def _stop(self, number: int, _: object) -> None:
        self.stopped_by = signal.Signals(number)

    def run(self) -> None:
        all_lack = ""
        for check in self.checks:
            if all_lack or check.lacks:
                outcome = Outcome(Verdict.SKIPPED, all_lack or check.lacks)
            elif self.stopped_by:
                outcome = Outcome(Verdict.NOT_RUN, self.stopped_by.name)
            elif self.deadline - time.monotonic() < LEAST_SHARE * check.limit:
                outcome = Outcome(Verdict.NOT_RUN, "no time")
            else:
                self._record(check, Outcome(Verdict.CUT_SHORT, "it was running when this was written"))
                outcome = self._run_one(check)
            if check.is_gate and outcome.verdict is Verdict.SKIPPED:
                all_lack = outcome.note
            self._record(check, outcome)
            say(f"{outcome.verdict.value:<10}{check.name:<20}{outcome.seconds:4.0f} s  {outcome.note}")

    def _run_one(self, check: Check) -> Outcome:
        began = time.monotonic()
        with (
            self.log.open("ab", buffering=0) as log,
            tempfile.TemporaryDirectory(prefix="troupe-") as scratch,
        ):
            log.write(f"\n==== {check.name}: {check.about}\n".encode())
            start = log.tell()
            try:
                process = subprocess.Popen(
                    check.command,
                    env={**os.environ, **check.env, "TMPDIR": scratch},
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,  # a terminal's Ctrl-C is for the runner alone
                )
                outcome = self._watch(process, check, start)
            except OSError as error:
                outcome = Outcome(Verdict.FAILED, str(error))
            finally:
                stuck = end_descendants()
        output = self._shorten_output(start)
        if stuck:
            outcome = Outcome(Verdict.FAILED, f"the processes {stuck} would not end")
        if outcome.verdict is Verdict.FAILED:
            say("\n".join(f"    {line[:200]}" for line in output.splitlines()[-15:]))
        return Outcome(outcome.verdict, outcome.note, round(time.monotonic() - began, 1))

    def _watch(self, process: "subprocess.Popen[bytes]", check: Check, start: int) -> Outcome:
        def wait(until: float, stoppable: bool) -> None:
            while process.poll() is None and time.monotonic() < until and not (stoppable and self.stopped_by):
                reap_orphans(but=process.pid)
                time.sleep(0.02)

        hangs_at = time.monotonic() + check.limit
        wait(min(hangs_at, self.deadline), stoppable=True)
        status, output = process.poll(), self._output(start)
        if status is not None:
            return judge(status, output)

        cause = self.stopped_by.name if self.stopped_by else "no time"
        hung = time.monotonic() >= hangs_at
        process.send_signal(signal.SIGINT)
        wait(time.monotonic() + GRACE, stoppable=False)
        if hung:
            return Outcome(Verdict.FAILED, f"it did not end in {check.limit:g} s")
        # The output is from before the signal, which Catch2 reports as a failure of its own.
        if re.search(r"\b(FAILED|ERROR)(:|\s+\[|$)", output, re.MULTILINE):
            return Outcome(Verdict.FAILED, f"it had failed when it was cut short: {cause}")
        return Outcome(Verdict.CUT_SHORT, cause)

    def _output(self, start: int) -> str:
        with self.log.open("rb") as log:
            log.seek(start)
            return log.read().decode(errors="replace")

    def _shorten_output(self, start: int) -> str:
        """A broken kernel can fail a million assertions, and the log must stay small enough to carry away."""
        output = self._output(start)
        if len(output) > 2 * KEPT_BYTES:
            os.truncate(self.log, start + KEPT_BYTES)
            with self.log.open("a", encoding="utf-8") as log:
                log.write(f"\n[the middle is left out]\n{output[-KEPT_BYTES:]}")
        return output

    def _record(self, check: Check, outcome: Outcome) -> None:
        self.outcomes[check.name] = outcome
        rows = [
            {
                "check": c.name,
                "about": c.about,
                "result": o.verdict.value,
                "seconds": o.seconds,
                "note": o.note,
            }
            for c, o in zip(self.checks, self.outcomes.values(), strict=True)
        ]
        table = [
            [key.capitalize() for key in rows[0]],
            ["---"] * len(rows[0]),
            *(row.values() for row in rows),
        ]
        markdown = "".join(f"| {' | '.join(map(str, cells))} |\n" for cells in table)
        files = {"checks.md": f"{markdown}\n{self.summary()}\n", "checks.json": json.dumps(rows, indent=2)}
        for name, text in files.items():
            (self.out / f"{name}.new").write_text(text, encoding="utf-8")
            (self.out / f"{name}.new").replace(self.out / name)

    def having(self, *verdicts: Verdict) -> list[str]:
        return [name for name, outcome in self.outcomes.items() if outcome.verdict in verdicts]

    def summary(self) -> str:
        counts = Counter(outcome.verdict for outcome in self.outcomes.values())
        text = ", ".join(f"{counts[verdict]} {verdict.value.lower()}" for verdict in Verdict) + "."
        if left := self.having(Verdict.CUT_SHORT, Verdict.NOT_RUN):
            text += f"\nLeft to run: {' '.join(left)}"
        return text

    def status(self) -> int:
        """It is 0 only if nothing failed, and something passed besides a gate."""
        if self.stopped_by:
            return 128 + self.stopped_by
        if self.having(Verdict.FAILED):
            return 1
        gates = {check.name for check in self.checks if check.is_gate}
        return 0 if set(self.having(Verdict.PASSED)) - gates else SKIPPED_STATUS


def say(text: str) -> None:
    with suppress(OSError):  # a terminal that has gone must not end the run before its results are written
        print(text, flush=True)
