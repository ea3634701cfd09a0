"""The model over a whole sequence, without a cache, with a policy's attention in NumPy."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxllm.models.decoder import Decoder
from tests import rocketkv


def divided(scores, budget, window, floor):
    """Ada-KV: the indices that each head keeps, given the scores of its tokens."""
    if sum(map(len, scores)) <= budget * len(scores):
        return [list(range(len(own))) for own in scores]
    kept = []
    for own in scores:
        old = len(own) - window
        kept.append({*rocketkv.best(own[:old], max(floor - window, 0)), *range(old, len(own))})
    rest = [
        (-x, h, i) for h, own in enumerate(scores) for i, x in enumerate(own) if i not in kept[h]
    ]
    for _, head, index in sorted(rest)[: budget * len(scores) - sum(map(len, kept))]:
        kept[head].add(index)
    return list(map(sorted, kept))


def run(params, tokens, prompt_len, policy, dense_appends=0, evict_at=None, update=None):
    """Returns every token's logits, and the positions that each layer and KV head first kept.

    The `dense_appends` tokens after the prompt see all the survivors. A policy that keeps scores
    ranks by `update(scores)`, or by the scores themselves.
    """
    config, kept, count = params.config, [], len(tokens)
    tokens, window = [*tokens, *[0] * (-count % 160)], policy.window_size  # few shapes are compiled
    if evict_at:
        prompt_len, dense_appends = evict_at, prompt_len - evict_at

    def stored(rows):
        return rows.astype(jnp.dtype(policy.kt_cache_dtype or "float32")).astype(np.float64)

    def layer(q, k, v, scores, budget, topk):
        """Each array's first axis is the KV head."""
        held, heads = [[] for _ in k], range(len(k))

        def rank(h):
            if not policy.keeps_scores:
                return rocketkv.votes(q[h, held[h][-window:]], k[h, held[h]], policy.kernel_size)
            scores[h, held[h]] = (update or np.copy)(scores[h, held[h]])
            return scores[h, held[h]]

        def cut(least):
            if np.mean(list(map(len, held))) < least:
                return
            floor = int(0.2 * budget) if policy.adaptive_heads else budget
            for h, indices in enumerate(divided([*map(rank, heads)], budget, window, floor)):
                held[h] = [held[h][i] for i in indices]

        def head(h, t):
            held[h].append(t)
            seen = np.array(held[h])
            if policy.accumulate:
                weights = rocketkv.softmax(q[h, t] @ k[h, seen].T / np.sqrt(k.shape[2]))
                every = np.vstack([scores[h, seen], weights])
                scores[h, seen] = getattr(every, policy.accumulate)(axis=0)
            if t >= prompt_len + dense_appends and topk:
                size, topr = policy.page_size, getattr(policy, "topr", None)
                chosen = rocketkv.selected(q[h, t], k[h, seen], size, topr, topk, stored)
                seen = seen[rocketkv.slots(chosen, len(seen), size)]
            return rocketkv.attention(q[h, t], k[h, seen], v[h, seen])

        for t in range(count):
            yield [head(h, t) for h in heads]
            if t == prompt_len - 1:
                if budget:
                    cut(least=budget + 1)
                kept.append(list(map(list, held)))
            elif t >= prompt_len + dense_appends - 1 and policy.evict_every:
                cut(least=budget + policy.evict_every)

    def attend(qkv, index):
        q, k, v = qkv.apart()
        padded = np.zeros(q.shape, np.float32)
        scores = policy.score_hidden(qkv.hidden, index) if policy.score_hidden else k[..., 0] * 0
        q = q.reshape(len(q), k.shape[1], -1, q.shape[2])
        arrays = (np.array(x, np.float64)[:count].swapaxes(0, 1) for x in (q, k, v, scores))
        budget, topk = (
            x[index] if isinstance(x, tuple) else x for x in (policy.prompt_budget, policy.topk)
        )
        if isinstance(budget, float):
            budget = max(math.floor(budget * prompt_len + 1e-9), window + 1)
        padded[:count] = np.reshape(list(layer(*arrays, budget, topk)), padded[:count].shape)
        return padded, index

    with jax.disable_jit():
        states = list(range(config.num_hidden_layers))
        inputs = (jnp.array(tokens), jnp.arange(len(tokens)), jnp.int32(prompt_len), attend, states)
        logits = Decoder(config).apply({"params": params.weights}, *inputs)[0].logits()
    return np.asarray(logits)[:count], kept if policy.adaptive_heads else list(map(np.array, kept))


def assert_logprobs(params, policy, done, **options):
    count, tokens = len(done.prompt_token_ids), done.token_ids
    logits, _ = run(params, done.prompt_token_ids + tokens, count, policy, **options)
    expected = jax.nn.log_softmax(logits[count - 1 : -1])
    np.testing.assert_allclose(
        done.logprobs, np.asarray(expected)[range(len(tokens)), tokens], atol=2e-4
    )
