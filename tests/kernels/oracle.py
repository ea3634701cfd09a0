"""Attention in NumPy float64, a query at a time. It shares no code with the kernels."""

import ml_dtypes
import numpy as np

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def attention(
    q,
    keys,
    values,
    scale=None,
    window_left=-1,
    mask=None,
    causal=True,
    sinks=None,
    out_scale=1,
    alibi_slopes=None,
    logits_soft_cap=None,
    score_mod=None,
):
    """The output and the LSE of one sequence's last tokens. q is [n, Hq, d]; keys [len, Hkv, d]."""
    q, keys, values = (np.asarray(x, np.float64) for x in (q, keys, values))
    (count, q_heads, d), kv_heads = q.shape, keys.shape[1]
    grouped = q.reshape(count, kv_heads, q_heads // kv_heads, d)
    sinks = np.full(q_heads, -np.inf) if sinks is None else np.asarray(sinks, np.float64)
    out, lse = np.zeros((count, q_heads, values.shape[2])), np.tile(sinks, (count, 1))
    old = len(keys) - count
    for i in range(count):
        places = np.arange(len(keys))
        seen, own = (places <= old + i) | (not causal), old + i
        if mask is not None:
            places = np.concatenate([np.arange(old), old + mask.sum(1) - 1])
            seen, own = np.concatenate([np.ones(old, bool), mask[i]]), places[own]
        seen = np.flatnonzero(seen & ((places >= own - window_left) | (window_left < 0)))
        if not len(seen):
            continue
        if seen[-1] - seen[0] + 1 == len(seen):  # a slice copies nothing
            seen = slice(seen[0], seen[-1] + 1)
        scores = grouped[i] @ keys[seen].transpose(1, 2, 0) * (scale or d**-0.5)
        if logits_soft_cap:
            scores = logits_soft_cap * np.tanh(scores / logits_soft_cap)
        if alibi_slopes is not None:
            scores -= alibi_slopes.reshape(kv_heads, -1, 1) * np.abs(places[seen] - own)
        if score_mod:
            heads = np.arange(q_heads).reshape(kv_heads, -1, 1)
            scores = np.broadcast_to(score_mod(np, scores, heads, own, places[seen]), scores.shape)
        peak = np.maximum(scores.max(-1).ravel(), sinks)
        weights = np.exp(scores - peak.reshape(kv_heads, -1, 1))
        total = weights.sum(-1).ravel() + np.exp(sinks - peak)
        out[i] = (weights @ values[seen].swapaxes(0, 1)).reshape(q_heads, -1) / total[:, None]
        lse[i] = peak + np.log(total)
    return out * out_scale, lse


def nvfp4(rows, global_scale=1):
    """The codes, one to a byte, and the scales of `[tokens, n]` values."""
    blocks = np.asarray(rows, np.float64).reshape(len(rows), -1, 16) * global_scale
    scales = np.minimum(np.abs(blocks).max(-1) / 6, 448).astype(ml_dtypes.float8_e4m3fn)
    codes = np.zeros(blocks.shape, np.uint8)
    for index in np.ndindex(blocks.shape):
        if scale := float(scales[index[:2]]):
            distances = np.abs(E2M1 - abs(blocks[index]) / scale)
            nearest = min(range(8), key=lambda code: (distances[code], code % 2))
            codes[index] = nearest + 8 * np.signbit(blocks[index])
    return codes.reshape(len(rows), -1), scales


def unpacked(codes):
    codes = np.asarray(codes)
    return np.stack([codes & 15, codes >> 4], axis=-1).reshape(*codes.shape[:-1], -1)
