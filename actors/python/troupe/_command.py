"""The `cluster` command of a wheel."""

import os
import signal
import sys

from . import PROGRAM


def main() -> None:
    # A program keeps ignoring the signals that Python ignores.
    for number in signal.SIGPIPE, signal.SIGXFSZ:
        signal.signal(number, signal.SIG_DFL)
    os.execv(PROGRAM, [str(PROGRAM), *sys.argv[1:]])
