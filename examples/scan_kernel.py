"""Mamba's selective scan, the second example of docs/kernels.md."""

from typing import Any

import numpy as np

import anyshape
from anyshape.script import LANES, ceil_div, exp, f32, fma, registers, tasks, unroll

STATES = 16


@anyshape.kernel(
    f"f32[b, l, d], f32[b, l, d], f32[{STATES}, d], f32[b, l, {STATES}], f32[b, l, {STATES}], f32[d]"
    f" -> f32[b, l, d], f32[b, {STATES}, d]"
)
def selective_scan(
    x: Any, delta: Any, a: Any, b: Any, c: Any, skip: Any, y: Any, last: Any
) -> None:
    batch, length, channels = x.shape
    for item, strip in tasks(batch, ceil_div(channels, LANES)):
        j = strip * LANES
        state = registers(f32, STATES, lanes=LANES)
        for t in range(length):
            u, step = x[item, t, j : j + LANES], delta[item, t, j : j + LANES]
            total = skip[j : j + LANES] * u
            for s in unroll(STATES):
                decay = exp(step * a[s, j : j + LANES])
                state[s] = fma(decay, state[s], step * u * b[item, t, s])
                total = fma(state[s], c[item, t, s], total)
            y[item, t, j : j + LANES] = total
        for s in unroll(STATES):
            last[item, s, j : j + LANES] = state[s]


def reference(x: Any, delta: Any, a: Any, b: Any, c: Any, skip: Any) -> tuple[Any, Any]:
    """The same recurrence in NumPy, a step at a time."""
    state, y = np.zeros((len(x), *a.shape), x.dtype), np.empty_like(x)
    for t in range(x.shape[1]):
        step = delta[:, t, None]
        state = np.exp(step * a) * state + step * x[:, t, None] * b[:, t, :, None]
        y[:, t] = (state * c[:, t, :, None]).sum(1) + skip * x[:, t]
    return y, state


def sample(batch: int, length: int, channels: int) -> list[Any]:
    """Seeded inputs, with steps that are positive and states that decay."""
    tokens, states = (batch, length, channels), (batch, length, STATES)
    shapes = [tokens, tokens, (STATES, channels), states, states, (channels,)]
    random = np.random.default_rng(0)
    x, delta, a, b, c, skip = (random.standard_normal(it, np.float32) for it in shapes)
    return [x, abs(delta) / 8, -abs(a), b, c, skip]


if __name__ == "__main__":
    inputs = sample(2, 50, 100)
    print(f"largest error: {np.abs(selective_scan(*inputs)[0] - reference(*inputs)[0]).max():.1e}")
