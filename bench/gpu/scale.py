"""The sizes of the benchmark: the real ones, and tiny ones that try every part of it on any device."""

from dataclasses import dataclass

from bench.common.synthetic import LLAMA3_8B, Shape

MIB = 1 << 20


@dataclass(frozen=True)
class Scale:
    shape: Shape
    large_shape: Shape
    batches: tuple[int, int, int]
    context: int
    steps: int  # timed for each figure
    product_size: int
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
    large_shape=Shape(80, 8192, 28672, 64, 8, 128256, tied=False, rope_theta=5e5),
    batches=(16, 64, 128),
    context=512,
    steps=32,
    product_size=8192,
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

TINY = Scale(
    shape=Shape(2, 128, 256, 2, 1, 512, tied=False, rope_theta=5e5),
    large_shape=Shape(3, 128, 320, 2, 1, 512, tied=False, rope_theta=5e5),
    batches=(2, 4, 8),
    context=32,
    steps=4,
    product_size=64,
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
