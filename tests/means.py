"""The ways in which people write a mean. Each takes losses and a mask, both of rows by tokens."""

import jax
import jax.numpy as jnp
import numpy as np


def masked(x, m):
    return (x * m).sum() / m.sum()


def in_chunks(x, m):
    def add(sums, chunk):
        return (sums[0] + (chunk[0] * chunk[1]).sum(), sums[1] + chunk[1].sum()), None

    total, count = jax.lax.scan(add, (0.0, 0), (x.T, m.T))[0]
    return total / count


def by_shares(x, m):
    return (x * (m / jnp.maximum(m.sum(), 1))).sum()


def guarded_by_cond(x, m):
    return jax.lax.cond(m.sum() > 0, lambda: masked(x, m), lambda: 0.0)


def pooled(x, m):
    """The mean over the rows of each row's mean, as for graphs."""
    rows = jnp.repeat(jnp.arange(len(x)), x.shape[1]) + 0 * m.ravel()
    sums, counts = (jax.ops.segment_sum(y.ravel(), rows, len(x)) for y in (x * m, 1.0 * m))
    return (sums / jnp.maximum(counts, 1)).mean()


ONE_COUNT = {
    "masked": masked,
    "maximum": lambda x, m: (x * m).sum() / jnp.maximum(m.sum(), 1),
    "clip": lambda x, m: jnp.where(m, x, 0).sum() / jnp.clip(m.astype("f4").sum(), 1e-9),
    "epsilon": lambda x, m: (x * m).sum() / (m.sum() + 1e-9),
    "where": lambda x, m: jnp.where(m.any(), (x * m).sum() / jnp.where(m.any(), m.sum(), 1), 0),
    "cond": guarded_by_cond,
    "mean where": lambda x, m: x.mean(where=m),
    "nanmean": lambda x, m: jnp.nanmean(jnp.where(m, x, jnp.nan)),
    "average": lambda x, m: jnp.average(x, weights=0.3 * m),
    "two means": lambda x, m: (x * m).mean() / m.mean(),
    "reciprocal": lambda x, m: (x * m).sum() * (1 / jnp.count_nonzero(m)),
    "jnp.reciprocal": lambda x, m: (x * m).sum() * jnp.reciprocal(m.astype("f4").sum()),
    "in proportion": lambda x, m: x.mean(where=m) + jnp.stack([x, x], -1).mean(where=m[..., None]),
    "compared": lambda x, m: masked(x, m != 0) + masked(x[..., None], m[..., None] != 0),
    "switched off": lambda x, m: masked(x, m) + 0.0 * x.mean(),
    "shares": by_shares,
    "dot": lambda x, m: x.ravel() @ m.ravel() / m.sum(1).sum(),
    "complement": lambda x, m: (x * m).sum() / (m.size - (~m).sum()),
    "in bits": lambda x, m: 1 - masked(x, m) / np.log(2),
    "one count twice": lambda x, m: masked(x, m) + 0.1 * masked(x**2, m.astype("f4")),
    "stacked": lambda x, m: jnp.stack([masked(x, m), masked(x**2, m)]).mean(),
    "jit": jax.jit(masked),
    "remat": jax.checkpoint(masked),
    "chunks": in_chunks,
    "plain": lambda x, m: x.mean(),
    "of rows": lambda x, m: ((x * m).sum(1) / jnp.maximum(m.sum(1), 1)).mean(),
    "vmap": lambda x, m: jax.vmap(by_shares)(x, m).mean(),
    "by columns": lambda x, m: x.mean(0).mean(),
    "sum by rows": lambda x, m: (x * m).sum() / len(x),
    "rows by map": lambda x, m: jax.lax.map(lambda row: by_shares(*row), (x, m)).mean(),
    "pooled": pooled,
    "two plain": lambda x, m: x.mean() + x[:, 0].mean(),
}
SEVERAL_COUNTS = {
    "and a plain one": lambda x, m: masked(x, m) - 0.1 * x.mean(),
    "two masks": lambda x, m: (masked(x, m) + 3 * masked(x, ~m)) / 2,
    "tasks": lambda x, m: ((x * m).sum(0) / m.sum(0)).mean(),
}


def masked_rows(seed, rows=8, tokens=3):
    """Rows 1 and 5, which are one of four micro-batches, are all padding."""
    random = np.random.default_rng(seed)
    mask = random.random((rows, tokens)) < random.random((rows, 1))
    mask[0], mask[[1, 5]] = True, False
    return {"x": random.normal(size=(rows, tokens)).astype("f4"), "mask": mask}
