"""Random attention problems whose unused memory is as hostile as it can be."""

import dataclasses

import jax.numpy as jnp
import numpy as np

import pallas_kernels
from tests.kernels import oracle

# Three roundings to the type (weights, output and slack for the sums), on values of order 1.
TOLERANCE = {"bfloat16": 3 * 2**-8, "float16": 3 * 2**-11, "float32": 1e-5}


@dataclasses.dataclass
class Problem:
    """Pages are shuffled, unused rows hold NaN, and unused table entries point anywhere."""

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

    def __post_init__(self):
        rng = np.random.default_rng(self.seed)
        dtype, size, (q_heads, kv_heads) = jnp.dtype(self.dtype), self.page_size, self.heads

        stored = jnp.dtype(self.pool_dtype or dtype)

        def normal(lens, heads, dtype):
            return [rng.standard_normal((n, heads, self.d)).astype(dtype) for n in lens]

        self.q = normal(self.q_lens, q_heads, dtype)
        self.keys, self.values = (normal(self.kv_lens, kv_heads, stored) for _ in range(2))
        width = max(self.kv_lens) // size + 2
        pages = len(self.kv_lens) * width
        self.k_pages, self.v_pages = np.full((2, pages, kv_heads, size, self.d), self.fill, stored)
        self.table = rng.choice([-1, 0, pages, 2**30], (len(self.kv_lens), width)).astype(np.int32)
        free = iter(rng.permutation(pages))
        for row, (kv_len, q_len) in enumerate(zip(self.kv_lens, self.q_lens, strict=True)):
            passed = 0 if self.window_left < 0 else max(kv_len - q_len - self.window_left, 0)
            for start in range(passed // size * size, kv_len, size):
                page = self.table[row, start // size] = next(free)
                for pool, source in ((self.k_pages, self.keys), (self.v_pages, self.values)):
                    rows = source[row][start : start + size]
                    pool[page, :, : len(rows)] = rows.swapaxes(0, 1)

    @property
    def paged(self):
        return self.k_pages, self.v_pages, self.table, np.array(self.kv_lens, np.int32)

    @property
    def options(self):
        return {"scale": self.scale, "window_left": self.window_left}

    def expected(self):
        rows = zip(self.q, self.keys, self.values, strict=True)
        masks = [None] * len(self.q) if self.mask is None else self.mask
        pairs = zip(rows, masks, strict=True)
        return np.concatenate([oracle.attention(*r, **self.options, mask=m) for r, m in pairs])

    def decode(self, backend):
        q = np.stack(self.q)
        out = pallas_kernels.paged_decode(
            q, *self.paged, mask=self.mask, backend=backend, **self.options
        )
        assert (out.shape, out.dtype) == (q.shape, q.dtype)
        return np.concatenate(np.asarray(out))

    def prefill(self, backend, before=0, after=0):
        """Surrounds the queries with rows of NaN that belong to no sequence."""
        q = np.concatenate(self.q)
        q = np.pad(q, ((before, after), (0, 0), (0, 0)), constant_values=np.nan)
        starts = np.cumsum([before, *self.q_lens], dtype=np.int32)
        out = pallas_kernels.paged_prefill(q, *self.paged, starts, backend=backend, **self.options)
        assert (out.shape, out.dtype) == (q.shape, q.dtype)
        out = np.asarray(out)
        assert (out[:before] == 0).all() and (out[starts[-1] :] == 0).all()
        return out[before : starts[-1]]

    def check(self, out):
        tolerance = TOLERANCE[self.dtype]
        out, expected = np.asarray(out, np.float64), self.expected()
        np.testing.assert_allclose(out, expected, atol=tolerance, rtol=tolerance, equal_nan=False)
        # Long rows average to small values, which an absolute bound would not see.
        error = np.linalg.norm(out - expected, axis=-1)
        assert (error <= tolerance * np.linalg.norm(expected, axis=-1)).all()
