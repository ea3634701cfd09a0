"""RocketKV in NumPy float64, for one KV head. It shares no code with the packages.

Keys and values are [n, d]. A token's queries are [group, d].
"""

import numpy as np


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def best(scores, count):
    """In rising order of index. The lower index wins a tie."""
    return sorted(sorted(range(len(scores)), key=lambda i: (-scores[i], i))[:count])


def votes(queries, keys, kernel_size):
    """Stage 1: each token's score, given the queries of the last tokens. Theirs is infinite."""
    (n, d), window = keys.shape, len(queries)
    old, reach = n - window, kernel_size // 2
    total = np.zeros(old)
    for t, q in zip(range(old, n), queries, strict=True):
        total += softmax(q @ keys[: t + 1].T / np.sqrt(d))[:, :old].sum(0)
    return [total[max(j - reach, 0) : j + reach + 1].max() for j in range(old)] + [np.inf] * window


def summaries(keys, size):
    """A row for each complete run of `size` keys: its least values, then its greatest."""
    runs = keys[: len(keys) // size * size].reshape(-1, size, keys.shape[1])
    return np.concatenate([runs.min(1), runs.max(1)], axis=1)


def summary_scores(q, rows, topr):
    d = q.shape[1]
    if not len(rows):
        return np.zeros(0)
    channels = best(np.abs(q).sum(0), topr or d)
    bounds = np.where(q.sum(0) > 0, rows[:, d:], rows[:, :d])
    total = 0
    for head in q:
        used = np.abs(head[channels]).sum()
        tau = np.sqrt(d * used / np.abs(head).sum()) if used else 1
        total += softmax(bounds[:, channels] @ head[channels] / tau)
    return total


def selected(q, keys, size, topr, topk, stored=lambda rows: rows):
    """Stage 2: the summaries that the last token selects beside its own."""
    return best(summary_scores(q, stored(summaries(keys[:-1], size)), topr), topk - 1)


def slots(chosen, length, size):
    own = (length - 1) // size
    return [t for u in [*chosen, own] for t in range(u * size, (u + 1) * size) if t < length]


def attention(q, keys, values):
    return softmax(q @ keys.T / np.sqrt(q.shape[1])) @ values
