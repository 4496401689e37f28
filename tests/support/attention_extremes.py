"""Calls of attention whose scores or values are at the ends of float32's range.

The products of queries and keys are exact in float32, so all of an error is the softmax's.
"""

import numpy as np

LARGEST = np.finfo("f4").max
#: Of a key's first element, which is its product with a query; of the scale; and of the mask.
SCORES = {
    "huge and equal": (lambda r, n: np.full(n, 2.0**66), 0.3, lambda r, n: r.normal(0, 2, n)),
    "huge on two levels": (
        lambda r, n: r.choice([2.0**66, -(2.0**70)], n),
        -0.3,
        lambda r, n: r.normal(0, 2, n),
    ),
    "past float32": (lambda r, n: np.full(n, 2.0**100), 3e30, lambda r, n: r.normal(0, 2, n)),
    "below float32": (lambda r, n: np.full(n, 2.0**100), -3e30, lambda r, n: r.normal(0, 2, n)),
    "below float32, unmasked": (lambda r, n: np.full(n, 2.0**100), -3e30, None),
    "a mask of -1e4": (lambda r, n: r.integers(-9, 9, n), 0.3, lambda r, n: np.full(n, -1e4)),
    "a mask of -1e9": (lambda r, n: r.integers(-9, 9, n), 0.3, lambda r, n: np.full(n, -1e9)),
    "the lowest mask": (lambda r, n: r.integers(-9, 9, n), 0.3, lambda r, n: np.full(n, -LARGEST)),
    "padding": (
        lambda r, n: r.integers(-9, 9, n),
        0.3,
        lambda r, n: np.where(np.arange(n) < 0.6 * n, -LARGEST, 0),
    ),
    "a mask that rises through the limits": (
        lambda r, n: r.integers(-9, 9, n),
        0.3,
        lambda r, n: np.linspace(-600, 66, n),
    ),
    "a mask that cancels the scores": (
        lambda r, n: 2.0**16 * (np.arange(n) % 200),
        0.3,
        lambda r, n: -0.3 * 2.0**16 * (np.arange(n) % 200),
    ),
}


def extreme_scores(name, dtype, queries, keys):
    """q, k, v and the options. A third of the queries are usual ones, and some keys are hidden."""
    random = np.random.default_rng(0)
    products, scale, mask = SCORES[name]
    q, k = np.zeros((2, queries, 32)), np.zeros((1, keys, 32))
    is_extreme = np.arange(queries)[:, None] % 3 != 2
    q[..., :1], k[..., 0] = is_extreme, products(random, keys)
    options = {"scale": scale}
    if mask:
        added = np.where(is_extreme, mask(random, keys), 0)
        options["mask"] = np.where(np.arange(keys) % 9 == 5, -np.inf, added).astype("f4")
    return *(x.astype(dtype) for x in (q, k, random.standard_normal(k.shape))), options


def huge_values(size, dtype, queries, keys, columns=32):
    """q, k and v. The weights are nearly equal, and only the last of the columns is huge."""
    random = np.random.default_rng(0)
    q, k = random.normal(0, 0.1, (2, queries, 32)), random.standard_normal((1, keys, 32))
    v = random.uniform(0.5, 1, (1, keys, columns))
    v[..., -1] *= size
    return (x.astype(dtype) for x in (q, k, v))


def other_options(keys):
    sinks = np.array([1, -1e4], "f4")
    return (
        {},
        {"sinks": sinks},
        {"causal": True, "window": keys - 1, "softcap": 3e3, "sinks": sinks},
    )
