"""Runs Troupe's checks on a GPU. docs/gpu.md describes them."""

import argparse
import math
import sys
from pathlib import Path

from .checks import EMULATOR_SLOWNESS, ROOT, STAGES, TEST_STAGES, Commands, all_checks, gate
from .runner import Runner, say

FIRST_RUN_SECONDS = 560  # the rest of ten minutes is for unpacking, and for ending the last check


def parse_arguments() -> argparse.Namespace:
    names = [check.name for _, check in all_checks(Commands(Path(), False, ""))]
    parser = argparse.ArgumentParser(
        "scripts/test-gpu",
        description=__doc__,
        epilog=f"Stages: {' '.join(STAGES)}. Checks: {' '.join(names)}. "
        "scripts/test-gpu --pack [ARCHIVE] packs them for a machine with no compiler and no network.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("names", nargs="*", metavar="STAGE", help="a stage or a check; default: every stage but speed")
    add("--first-run", action="store_true", help=f"every stage, as far as it gets in {FIRST_RUN_SECONDS} s")
    add("--deadline", type=float, metavar="SECONDS", help="for the whole run")
    add("--out", type=Path, default=ROOT / "build" / "gpu-results", help="default: build/gpu-results")
    add("--emulator", action="store_true", help="rehearse at toy sizes on the lane emulator")
    add("--peer-python", default="python3", help="an interpreter that has PyTorch and Triton")
    arguments = parser.parse_intermixed_args()
    if unknown := [name for name in arguments.names if name not in (*STAGES, *names)]:
        parser.error(f"no such stage or check: {' '.join(unknown)}")
    if arguments.deadline is None:
        slowness = EMULATOR_SLOWNESS if arguments.emulator else 1
        arguments.deadline = slowness * FIRST_RUN_SECONDS if arguments.first_run else math.inf
    if not arguments.deadline > 0:
        parser.error("--deadline must be above 0")
    arguments.names = arguments.names or (STAGES if arguments.first_run else TEST_STAGES)
    return arguments


def main() -> int:
    arguments = parse_arguments()
    out = arguments.out.resolve()
    commands = Commands(out, arguments.emulator, arguments.peer_python)
    chosen = [check for stage, check in all_checks(commands) if {stage, check.name} & {*arguments.names}]
    try:
        runner = Runner([gate(commands), *chosen], out, arguments.deadline)
        for earlier in ("gpu.md", "gpu.json"):
            (out / earlier).unlink(missing_ok=True)
        runner.run()
    except OSError as error:
        sys.exit(f"scripts/test-gpu: {error}")
    if (out / "gpu.md").exists():
        say("\n" + (out / "gpu.md").read_text(encoding="utf-8"))
    if arguments.emulator:
        say("This was the lane emulator, so the speeds mean nothing.")
    say(f"{runner.summary()}\nThe results are in {out}.")
    return runner.status()


if __name__ == "__main__":
    sys.exit(main())
