"""The two ways to wait for an operation: in a thread, or in an event loop."""

import asyncio
import contextlib
import functools
import queue
from collections.abc import Callable, Coroutine
from typing import Any, Concatenate, ParamSpec, Self, TypeVar, Unpack

from . import _operations
from ._link import Calls, Endpoint, FilePath, Link, Receiver, Result
from ._operations import Steps
from ._requests import Options, Prompt, request_of
from ._results import Answer, Piece

P = ParamSpec("P")
T = TypeVar("T")
Tagged = tuple[int, Result]


def _in_this_loop(results: asyncio.Queue[Tagged]) -> Receiver:
    loop = asyncio.get_running_loop()

    def receive(result: Tagged) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(results.put_nowait, result)

    return receive


class _Closing:
    def close(self) -> None:
        raise NotImplementedError

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()


class _Stream(_Closing):
    def __init__(self, link: Link, receiver: Receiver, request: dict[str, Any]) -> None:
        self.answer = Answer()
        """All that has been read so far."""
        self._receiver = receiver
        self._calls = Calls(link, receiver)
        self._calls.begin("generate", request)

    def close(self) -> None:
        """Cancels the request. So does leaving a `with`, or dropping the stream."""
        if self._calls:
            self._calls.cancel()
            self._receiver((0, {}))  # wakes a reader

    def __del__(self) -> None:
        if hasattr(self, "_calls"):
            self._calls.cancel()

    def _piece_of(self, tag: int, update: Result) -> Piece | None:
        if not self._calls:
            return None
        self._calls.accept(tag, update)
        self.answer._add(update)
        piece = Piece()
        piece._add(update)
        return piece if piece.token_ids or piece.finish_reason else None


class Stream(_Stream):
    """The pieces of one answer, as they come."""

    def __init__(self, link: Link, request: dict[str, Any]) -> None:
        self._results: queue.SimpleQueue[Tagged] = queue.SimpleQueue()
        super().__init__(link, self._results.put, request)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Piece:
        try:
            while self._calls:
                if piece := self._piece_of(*self._results.get()):
                    return piece
        except BaseException:
            self.close()
            raise
        raise StopIteration


class AsyncStream(_Stream):
    """The pieces of one answer, as they come."""

    def __init__(self, link: Link, request: dict[str, Any]) -> None:
        self._results: asyncio.Queue[Tagged] = asyncio.Queue()
        super().__init__(link, _in_this_loop(self._results), request)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Piece:
        try:
            while self._calls:
                if piece := self._piece_of(*await self._results.get()):
                    return piece
        except BaseException:
            self.close()
            raise
        raise StopAsyncIteration


class _Client(_Closing):
    def __init__(self, cluster: FilePath | Endpoint) -> None:
        """Connects to the cluster of a nodes.yaml or a state folder, or to an Endpoint."""
        self._link = Link(cluster)

    def close(self) -> None:
        """Open calls fail as unavailable."""
        self._link.close()


def _blocking(operation: Callable[Concatenate[Calls, P], Steps[T]]) -> Callable[Concatenate[_Client, P], T]:
    def run(self: _Client, /, *arguments: P.args, **options: P.kwargs) -> T:
        results: queue.SimpleQueue[Tagged] = queue.SimpleQueue()
        calls = Calls(self._link, results.put)
        steps = operation(calls, *arguments, **options)
        try:
            next(steps)
            while True:
                result = results.get()
                calls.accept(*result)
                steps.send(result)
        except StopIteration as end:
            return end.value  # type: ignore[no-any-return]
        finally:
            calls.cancel()

    return functools.wraps(operation)(run)


def _awaitable(
    operation: Callable[Concatenate[Calls, P], Steps[T]],
) -> Callable[Concatenate[_Client, P], Coroutine[Any, Any, T]]:
    async def run(self: _Client, /, *arguments: P.args, **options: P.kwargs) -> T:
        results: asyncio.Queue[Tagged] = asyncio.Queue()
        calls = Calls(self._link, _in_this_loop(results))
        steps = operation(calls, *arguments, **options)
        try:
            next(steps)
            while True:
                result = await results.get()
                calls.accept(*result)
                steps.send(result)
        except StopIteration as end:
            return end.value  # type: ignore[no-any-return]
        finally:
            calls.cancel()

    return functools.wraps(operation)(run)


class Client(_Client):
    """Any thread may use it. A call waits without the GIL, and Ctrl-C cancels what it generates."""

    generate = _blocking(_operations.generate)
    sample = _blocking(_operations.sample)
    classify = _blocking(_operations.classify)
    embed = _blocking(_operations.embed)
    tokenize = _blocking(_operations.tokenize)
    detokenize = _blocking(_operations.detokenize)
    push = _blocking(_operations.push)
    roll_back = _blocking(_operations.roll_back)
    split_traffic = _blocking(_operations.split_traffic)
    remove = _blocking(_operations.remove)
    adapters = _blocking(_operations.adapters)
    status = _blocking(_operations.status)

    def stream(self, prompt: Prompt, **options: Unpack[Options]) -> Stream:
        return Stream(self._link, request_of(prompt, options))


class AsyncClient(_Client):
    """The same for asyncio, in any loop. Cancelling a task cancels what it generates."""

    generate = _awaitable(_operations.generate)
    sample = _awaitable(_operations.sample)
    classify = _awaitable(_operations.classify)
    embed = _awaitable(_operations.embed)
    tokenize = _awaitable(_operations.tokenize)
    detokenize = _awaitable(_operations.detokenize)
    push = _awaitable(_operations.push)
    roll_back = _awaitable(_operations.roll_back)
    split_traffic = _awaitable(_operations.split_traffic)
    remove = _awaitable(_operations.remove)
    adapters = _awaitable(_operations.adapters)
    status = _awaitable(_operations.status)

    def stream(self, prompt: Prompt, **options: Unpack[Options]) -> AsyncStream:
        return AsyncStream(self._link, request_of(prompt, options))
