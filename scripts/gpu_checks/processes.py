"""Finds and ends all that this process has started, even a cluster that detached itself."""

import ctypes
import os
import signal
import time
from contextlib import suppress
from pathlib import Path

PR_SET_CHILD_SUBREAPER = 36
PATIENCE = 10  # seconds; a process that is stuck in the GPU's driver may outlast SIGKILL


def adopt_orphans() -> None:
    """From now on, a descendant whose parent ends becomes a child of this process."""
    if ctypes.CDLL(None, use_errno=True).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) != 0:
        raise OSError(ctypes.get_errno(), "cannot adopt orphaned processes")


def children() -> list[int]:
    found = []
    for entry in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            # The parent is the second field after the name, which may hold any character.
            if int((entry / "stat").read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                found.append(int(entry.name))
    return found


def end_descendants() -> list[int]:
    """Kills a generation at a time, so that no supervisor restarts a node. Returns the survivors."""
    deadline = time.monotonic() + PATIENCE
    while (left := children()) and time.monotonic() < deadline:
        for pid in left:
            os.kill(pid, signal.SIGKILL)  # a child's id is never reused before it has been waited for
            os.waitpid(pid, os.WNOHANG)
        time.sleep(0.01)
    return left


def reap_orphans(but: int) -> None:
    """An ended process that nobody waits for would look alive to `cluster down`."""
    with suppress(ChildProcessError):
        while (ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)) and ended.si_pid != but:
            os.waitpid(ended.si_pid, 0)
