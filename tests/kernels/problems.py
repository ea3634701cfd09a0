"""Random attention problems whose unused memory is as hostile as it can be."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

import pallas_kernels
from tests.kernels import oracle

# Three roundings to the type (weights, output and slack for the sums), on values of order 1.
TOLERANCE = {"bfloat16": 3 * 2**-8, "float16": 3 * 2**-11, "float32": 1e-5}


@dataclasses.dataclass
class Problem:
    """Pages are shuffled, unused rows hold NaN, and unused table entries point anywhere.

    Each way to run it returns `[tokens, q_heads, value_d]`, and checks any LSE itself.
    """

    kv_lens: list[int]
    q_lens: list[int]
    heads: tuple[int, int] = (2, 1)
    d: int = 64
    page_size: int = 16
    dtype: str = "bfloat16"
    pool_dtype: str | None = None
    scale: float | None = None
    window_left: int = -1
    mask: np.ndarray | None = None
    fill: float = np.nan
    seed: int = 0
    causal: bool = True
    layout: str = "HND"
    out_scale: float = 1.0
    traced: bool = False  # the scales
    with_sinks: bool = False
    with_alibi: bool = False
    logits_soft_cap: float | None = None
    score_mod: object = None  # its first argument is NumPy, or jax.numpy
    return_lse: bool = False
    q_dtype: str | None = None
    out_dtype: str | None = None
    value_d: int | None = None  # for d = 576, the first channels of the keys
    shared: list[int] | None = None  # the slots in whole pages that each has of the one before

    def __post_init__(self):
        rng = np.random.default_rng(self.seed)
        dtype, size, (q_heads, kv_heads) = jnp.dtype(self.dtype), self.page_size, self.heads
        stored = jnp.dtype(self.pool_dtype or dtype)

        def normal(lens, heads, dtype):
            return [rng.standard_normal((n, heads, self.d)).astype(dtype) for n in lens]

        self.q = normal(self.q_lens, q_heads, jnp.dtype(self.q_dtype or dtype))
        self.keys, self.values = (normal(self.kv_lens, kv_heads, stored) for _ in range(2))
        shared = [n // size * size for n in self.shared or [0] * len(self.kv_lens)]
        for row, count in enumerate(shared):
            before = max((b for b in range(row) if self.kv_lens[b]), default=row)
            for own in (self.keys, self.values):
                own[row][:count] = own[before][: min(count, self.kv_lens[row])]
        width = max(self.kv_lens) // size + 2
        pages = len(self.kv_lens) * width
        self.k_pages, self.v_pages = np.full((2, pages, kv_heads, size, self.d), self.fill, stored)
        self.table = rng.choice([-1, 0, pages, 2**30], (len(self.kv_lens), width)).astype(np.int32)
        free = iter(rng.permutation(pages))
        for row, (kv_len, q_len) in enumerate(zip(self.kv_lens, self.q_lens, strict=True)):
            passed = 0 if self.window_left < 0 else max(kv_len - q_len - self.window_left, 0)
            self.table[row, : shared[row] // size] = self.table[row - 1, : shared[row] // size]
            for start in range(max(passed // size * size, shared[row]), kv_len, size):
                page = self.table[row, start // size] = next(free)
                for pool, source in ((self.k_pages, self.keys), (self.v_pages, self.values)):
                    rows = source[row][start : start + size]
                    pool[page, :, : len(rows)] = rows.swapaxes(0, 1)
        if self.layout == "NHD":
            self.k_pages, self.v_pages = self.k_pages.swapaxes(1, 2), self.v_pages.swapaxes(1, 2)
        self.values = [
            x[..., : self.value_d] for x in (self.keys if self.d == 576 else self.values)
        ]
        self.sinks = self.alibi_slopes = None
        if self.with_alibi:
            self.alibi_slopes = np.geomspace(0.25, 2**-8, q_heads, dtype=np.float32)
        if self.with_sinks:
            self.sinks = np.float32([*rng.uniform(-2, 6, q_heads - 1), -np.inf])

    @property
    def paged(self):
        return self.k_pages, self.v_pages, self.table, np.array(self.kv_lens, np.int32)

    @property
    def options(self):
        names = ("scale", "window_left", "causal", "sinks", "out_scale", "alibi_slopes")
        names += ("logits_soft_cap",)
        return {name: getattr(self, name) for name in names}

    @functools.cached_property
    def expected(self):
        rows = zip(self.q, self.keys, self.values, strict=True)
        masks = [None] * len(self.q) if self.mask is None else self.mask
        found = [
            oracle.attention(*r, **self.options, mask=m, score_mod=self.score_mod)
            for r, m in zip(rows, masks, strict=True)
        ]
        return [np.concatenate(parts) for parts in zip(*found, strict=True)]

    def decode(self, backend):
        q, options = np.stack(self.q), {"mask": self.mask, "backend": backend}
        if self.d == 576:
            inputs = q, self.k_pages[:, 0], *self.paged[2:]
            plan = pallas_kernels.plan_cascade(*inputs, backend=backend) if self.shared else None
            return self._run(pallas_kernels.mla_decode, *inputs, plan=plan, **options)
        op = pallas_kernels.cascade_decode if self.shared else pallas_kernels.paged_decode
        return self._run(op, q, *self.paged, layout=self.layout, **options)

    def prefill(self, backend, before=0, after=0):
        """Surrounds the queries with rows of NaN that belong to no sequence."""
        q, starts = packed(self.q, before, after)
        options = {"layout": self.layout, "backend": backend, "rows": slice(before, starts[-1])}
        return self._run(pallas_kernels.paged_prefill, q, *self.paged, starts, **options)

    def ragged(self, backend, before=0, after=0):
        (q, starts), (k, kv_starts) = (
            packed(self.q, before, after),
            packed(self.keys, after, before),
        )
        args = (q, k, packed(self.values, after, before)[0], starts, kv_starts)
        rows = slice(before, starts[-1])
        return self._run(pallas_kernels.ragged_attention, *args, backend=backend, rows=rows)

    def mixed(self, backend, before=0, after=0):
        def attend(*args, **options):
            return pallas_kernels.paged_attention(*args, **options)[0]

        q, starts = packed(self.q, before, after)
        options = {"layout": self.layout, "backend": backend, "rows": slice(before, starts[-1])}
        return self._run(attend, q, *self.paged, starts, **options)

    def _run(self, op, q, *args, rows=slice(None), **options):
        options |= self.options | {"return_lse": self.return_lse, "out_dtype": self.out_dtype}
        if self.score_mod:
            options["score_mod"] = functools.partial(self.score_mod, jnp)
        if self.traced:
            scales = {"scale": self.scale or self.d**-0.5, "out_scale": self.out_scale}
            found = jax.jit(lambda args, scales: op(*args, **options | scales))((q, *args), scales)
        else:
            found = op(q, *args, **options)
        out, lse = jax.device_get(found if self.return_lse else (found, None))
        assert out.shape == (*q.shape[:-1], self.value_d or self.d)
        assert out.dtype == jnp.dtype(self.out_dtype or self.dtype)
        out = out.reshape(-1, *out.shape[-2:])
        assert (np.delete(out, rows, axis=0) == 0).all()
        if self.return_lse:
            assert (lse.shape, lse.dtype) == (q.shape[:-1], np.float32)
            lse = lse.reshape(out.shape[:2])
            np.testing.assert_allclose(lse[rows], self.expected[1], atol=1e-4, rtol=1e-4)
            unseen = np.delete(lse, rows, axis=0)
            blank = np.broadcast_to(-np.inf if self.sinks is None else self.sinks, unseen.shape)
            np.testing.assert_allclose(unseen, blank, atol=1e-5)
        return out[rows]

    def check(self, out):
        tolerance = max(TOLERANCE[self.dtype], TOLERANCE[self.out_dtype or self.dtype])
        out, expected = (
            np.asarray(x, np.float64) / self.out_scale for x in (out, self.expected[0])
        )
        np.testing.assert_allclose(out, expected, atol=tolerance, rtol=tolerance, equal_nan=False)
        # Long rows average to small values, which an absolute bound would not see.
        error = np.linalg.norm(out - expected, axis=-1)
        assert (error <= tolerance * np.linalg.norm(expected, axis=-1)).all()


def packed(sequences, before=0, after=0):
    rows = np.pad(
        np.concatenate(sequences), ((before, after), (0, 0), (0, 0)), constant_values=np.nan
    )
    return rows, np.cumsum([before, *map(len, sequences)], dtype=np.int32)


def tree_mask(rng, batch, q_len):
    mask = np.tile(np.eye(q_len, dtype=bool), (batch, 1, 1))
    for row, node in np.ndindex(batch, q_len):
        if (parent := rng.integers(-1, node)) >= 0:
            mask[row, node] |= mask[row, parent]
    return mask
