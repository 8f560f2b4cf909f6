"""The sizes of the benchmark: the real ones, and tiny ones that try every part of it on any device."""

from dataclasses import dataclass

from bench.common.synthetic import LLAMA3_8B, Shape

MIB = 1 << 20
FORMATS = ("int4", "nf4", "fp8", "int8", "nvfp4", "mxfp4")
# The ranks that a batch's adapters take in turn, here and in steps.cpp.
RANKS = {"adapters": [16], "mixed": [8, 16, 32, 64]}


@dataclass(frozen=True)
class Scale:
    shape: Shape  # for the steps and the peers
    served_shape: Shape
    large_shape: Shape
    batches: tuple[int, int, int]
    context: int
    steps: int  # timed for each figure
    product_size: int
    reserved_bytes: int  # beside weights and pool: a workspace, the driver, the programs themselves
    pool_bytes: int  # for the steps; 0: what is free
    checker_pool_bytes: int
    large_pool_bytes: int
    adapters: int  # registered over HTTP
    capped_pool_bytes: int  # holds half of them at most
    host_cache_bytes: int  # holds them all
    streams: int
    stream_tokens: int
    trace_requests: int
    trace_tokens: str


FULL = Scale(
    shape=LLAMA3_8B,
    served_shape=LLAMA3_8B,
    large_shape=Shape(80, 8192, 28672, 64, 8, 128256, tied=False, rope_theta=5e5),
    batches=(16, 64, 128),
    context=512,
    steps=32,
    product_size=8192,
    reserved_bytes=2560 * MIB,
    pool_bytes=0,
    checker_pool_bytes=1024 * MIB,
    large_pool_bytes=30 * 1024 * MIB,
    adapters=2000,
    capped_pool_bytes=1000 * 14 * MIB,
    host_cache_bytes=2000 * 16 * MIB,
    streams=256,
    stream_tokens=256,
    trace_requests=1200,
    trace_tokens="8-512",
)

TINY_SHAPE = Shape(2, 128, 256, 2, 1, 512, tied=False, rope_theta=5e5)
TINY = Scale(
    shape=TINY_SHAPE,
    served_shape=TINY_SHAPE,
    large_shape=Shape(3, 128, 320, 2, 1, 512, tied=False, rope_theta=5e5),
    batches=(2, 4, 8),
    context=32,
    steps=4,
    product_size=64,
    reserved_bytes=64 * MIB,
    pool_bytes=32 * MIB,
    checker_pool_bytes=32 * MIB,
    large_pool_bytes=32 * MIB,
    adapters=16,
    capped_pool_bytes=MIB // 4,
    host_cache_bytes=64 * MIB,
    streams=4,
    stream_tokens=16,
    trace_requests=24,
    trace_tokens="4-16",
)
