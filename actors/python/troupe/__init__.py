"""Generates with a Troupe cluster, and pushes adapters to it."""

from pathlib import Path

from ._clients import AsyncClient, AsyncStream, Client, Stream
from ._errors import (
    ConflictError,
    Error,
    ForbiddenError,
    InternalError,
    InvalidError,
    NotFoundError,
    OverloadedError,
    UnavailableError,
)
from ._link import Endpoint
from ._requests import Options, Prompt
from ._results import Adapter, Answer, Piece

PROGRAM = Path(__file__).parent / "bundle/bin/cluster"
"""The `cluster` command that came with this module."""

__all__ = [
    "PROGRAM",
    "Adapter",
    "Answer",
    "AsyncClient",
    "AsyncStream",
    "Client",
    "ConflictError",
    "Endpoint",
    "Error",
    "ForbiddenError",
    "InternalError",
    "InvalidError",
    "NotFoundError",
    "Options",
    "OverloadedError",
    "Piece",
    "Prompt",
    "Stream",
    "UnavailableError",
]
