"""The matmuls of the tutorial in docs/kernels.md: a naive one, a tiled one, and one for GPUs."""

from typing import Any

import numpy as np

import anyshape
from anyshape.script import (
    LANES,
    TILE_ROWS,
    TILE_VECTORS,
    barrier,
    blocks,
    ceil_div,
    f32,
    fma,
    local,
    registers,
    repeat,
    shared,
    spatial,
    tasks,
    thread,
    unroll,
)

SIGNATURE = "f32[m, k], f32[k, n] -> f32[m, n]"


@anyshape.kernel(SIGNATURE)
def naive(a: Any, b: Any, c: Any) -> None:
    m, k = a.shape
    for i, j in tasks(m, b.shape[1]):
        total = 0.0
        for p in range(k):
            total += a[i, p] * b[p, j]
        c[i, j] = total


@anyshape.kernel(SIGNATURE)
def vectorised(a: Any, b: Any, c: Any) -> None:
    m, k = a.shape
    for i, strip in tasks(m, ceil_div(b.shape[1], LANES)):
        j = strip * LANES
        total = registers(f32, 1, lanes=LANES)
        for p in range(k):
            total[0] = fma(a[i, p], b[p, j : j + LANES], total[0])
        c[i, j : j + LANES] = total[0]


@anyshape.kernel(SIGNATURE)
def tiled(a: Any, b: Any, c: Any) -> None:
    m, k = a.shape
    width, height = TILE_VECTORS * LANES, 64 * TILE_ROWS
    for block, strip in tasks(ceil_div(m, height), ceil_div(b.shape[1], width)):
        left = strip * width
        panel = local(f32, k, width)
        for p in range(k):
            for v in unroll(TILE_VECTORS):
                j = v * LANES
                panel[p, j : j + LANES] = b[p, left + j : left + j + LANES]

        for top in range(block * height, min(block * height + height, m), TILE_ROWS):
            sums = registers(f32, TILE_ROWS, TILE_VECTORS, lanes=LANES)
            for p in range(k):
                for r in unroll(TILE_ROWS):
                    x = a[min(top + r, m - 1), p]
                    for v in unroll(TILE_VECTORS):
                        sums[r, v] = fma(x, panel[p, v * LANES : v * LANES + LANES], sums[r, v])
            for r in unroll(TILE_ROWS):
                if top + r < m:
                    for v in unroll(TILE_VECTORS):
                        j = left + v * LANES
                        c[top + r, j : j + LANES] = sums[r, v]


@tiled.on_gpu
def matmul(a: Any, b: Any, c: Any) -> None:
    m, k = a.shape
    n = b.shape[1]
    for down, across in blocks(ceil_div(m, 64), ceil_div(n, 64), threads=256):
        top, left, t = 64 * down, 64 * across, thread()
        a_tile, b_tile = shared(f32, 64, 16), shared(f32, 16, 64)
        cells = repeat(4, 4) * spatial(16, 16)
        sums = registers(f32, 4, 4)
        for start in range(0, k, 16):
            for i, p in (repeat(4, 1) * spatial(16, 16)).on(t):
                a_tile[i, p] = a[top + i, start + p] if top + i < m and start + p < k else 0.0
            for p, j in (repeat(4, 1) * spatial(4, 64)).on(t):
                b_tile[p, j] = b[start + p, left + j] if start + p < k and left + j < n else 0.0
            barrier()
            for p in unroll(16):
                for r, i in enumerate(cells.rows(t)):
                    for v, j in enumerate(cells.cols(t)):
                        sums[r, v] = fma(a_tile[i, p], b_tile[p, j], sums[r, v])
            barrier()
        for r, i in enumerate(cells.rows(t)):
            for v, j in enumerate(cells.cols(t)):
                if top + i < m and left + j < n:
                    c[top + i, left + j] = sums[r, v]


if __name__ == "__main__":
    x, y = np.random.default_rng(0).standard_normal((2, 100, 100), np.float32)
    for each in (naive, vectorised, matmul):
        print(f"largest error: {np.abs(each(x, y) - x @ y).max():.1e}")
