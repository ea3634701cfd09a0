"""Attention in NumPy float64, a query at a time. It shares no code with the kernels."""

import numpy as np


def attention(q, keys, values, scale=None, window_left=-1, mask=None):
    """The last `len(q)` tokens of one sequence. q is [n, Hq, d]; keys and values [len, Hkv, d]."""
    q, keys, values = (np.asarray(x, np.float64) for x in (q, keys, values))
    count, q_heads, d = q.shape
    grouped = q.reshape(count, keys.shape[1], q_heads // keys.shape[1], d)
    out = np.zeros_like(grouped)
    for i in range(count):
        slot = len(keys) - count + i
        if slot < 0:
            continue
        seen = slice(0 if window_left < 0 else max(slot - window_left, 0), slot + 1)
        if mask is not None:
            old = len(keys) - count
            places = np.concatenate([np.arange(old), old + mask.sum(1) - 1])
            seen = np.concatenate([np.ones(old, bool), mask[i]])
            seen &= (places >= places[slot] - window_left) | (window_left < 0)
        scores = grouped[i] @ keys[seen].transpose(1, 2, 0) * (scale or d**-0.5)
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        out[i] = weights @ values[seen].swapaxes(0, 1) / weights.sum(-1, keepdims=True)
    return out.reshape(q.shape)
