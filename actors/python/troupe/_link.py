"""The connection, and the thread that hands its results to whoever waits for them."""

import itertools
import os
import queue
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from . import _native
from ._errors import error_of

FilePath = str | os.PathLike[str]
# An update of a generation, or the `value` of another call. Either has `failure` and `last`.
Result = dict[str, Any]
# Takes a call's tag and one of its results, on the link's thread.
Receiver = Callable[[tuple[int, Result]], None]

_CLOSED = {"last": True, "failure": {"kind": "unavailable", "message": "the client is closed", "field": ""}}


@dataclass(frozen=True)
class Endpoint:
    """A cluster on other machines. `client.json` in its state folder names all of these."""

    addresses: Sequence[tuple[str, int]]
    """The hosts and ports of front nodes. The first that answers is used."""
    authority: FilePath
    certificate: FilePath
    key: FilePath


def _connect(place: FilePath | Endpoint) -> _native.Link:
    if not isinstance(place, Endpoint):
        return _native.Link(os.fspath(place))
    addresses = [{"host": host, "port": port} for host, port in place.addresses]
    return _native.Link(addresses, place.authority, place.certificate, place.key)


def _serve(
    place: FilePath | Endpoint,
    connected: queue.SimpleQueue[_native.Link | Exception],
    receivers: dict[int, Receiver],
    closed: threading.Event,
) -> None:
    try:
        native = _connect(place)
    except Exception as error:
        return connected.put(error)
    connected.put(native)
    while not closed.is_set():
        os.eventfd_read(native.descriptor())
        for tag, result in native.take():
            if receiver := receivers.pop(tag, None) if result["last"] else receivers.get(tag):
                receiver((tag, result))
    for tag, receiver in receivers.copy().items():
        receiver((tag, _CLOSED))


def _close(native: _native.Link, closed: threading.Event) -> None:
    if native.forked():
        return
    native.close()
    closed.set()
    os.eventfd_write(native.descriptor(), 1)


class Link:
    """A connection that closes when nothing refers to it. So its thread must not refer to it."""

    def __init__(self, place: FilePath | Endpoint) -> None:
        self.receivers: dict[int, Receiver] = {}
        self.tags = itertools.count()
        closed = threading.Event()
        # The thread connects too, so that Ctrl-C can end this wait.
        connected: queue.SimpleQueue[_native.Link | Exception] = queue.SimpleQueue()
        arguments = (place, connected, self.receivers, closed)
        threading.Thread(target=_serve, args=arguments, name="troupe", daemon=True).start()
        try:
            outcome = connected.get()
        except BaseException:
            closed.set()
            raise
        if isinstance(outcome, Exception):
            raise outcome
        self.native = outcome
        self.close = weakref.finalize(self, _close, outcome, closed)


class Calls:
    """The open calls of one operation, whose results all go to `receiver`."""

    def __init__(self, link: Link, receiver: Receiver) -> None:
        self._link = link
        self._receiver = receiver
        self._open: dict[int, _native.Generation | None] = {}

    def __len__(self) -> int:
        return len(self._open)

    def begin(self, method: str, *arguments: object) -> int:
        """Returns the tag of the call's results."""
        tag = next(self._link.tags)
        self._open[tag] = None
        self._link.receivers[tag] = self._receiver
        self._open[tag] = getattr(self._link.native, method)(tag, *arguments)
        return tag

    def accept(self, tag: int, result: Result) -> None:
        """Raises the result's failure, if it has one."""
        if result["last"]:
            self._open.pop(tag, None)
        if result["failure"]:
            raise error_of(result["failure"])

    def cancel(self) -> None:
        calls, self._open = self._open, {}
        for tag, generation in calls.items():
            self._link.receivers.pop(tag, None)
            if generation and not self._link.native.forked():
                generation.cancel()
