"""Indexing along the last axis, by indices known to be in range: in place in NumPy, and by a copy under a trace."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxmle.numerics.arrays import Array, is_traced

# Vectors of fewer entries than this are quicker to scatter end to end than with a call for each.
SHORT = 1000


def set_from(flat: Array, start: int, values: Array) -> Array:
    """Overwrite the entries of `flat` from `start` on with `values`."""
    if is_traced(flat, values):
        return jax.lax.dynamic_update_slice_in_dim(flat, values, start, -1)
    flat[..., start : start + values.shape[-1]] = values
    return flat


def gather(flat: Array, index: Array) -> Array:
    if is_traced(flat, index):
        return jnp.asarray(flat).at[..., index].get(mode="promise_in_bounds", wrap_negative_indices=False)
    return flat.take(index, -1, mode="clip")


def add_at(flat: Array, index: Array, values: Array) -> Array:
    """Add `values` to `flat` at `index`. Repeated indices add up."""
    if is_traced(flat, index, values):
        return jnp.asarray(flat).at[..., index].add(values, mode="promise_in_bounds", wrap_negative_indices=False)
    index = index.astype(np.intp, copy=False)
    # NumPy's quick loop takes one axis.
    if flat.ndim == 1:
        np.add.at(flat, index, values)
    elif len(index) < SHORT and flat.flags.c_contiguous and values.shape[:-1] == flat.shape[:-1] and flat.size:
        starts = np.arange(0, flat.size, flat.shape[-1])[:, None]
        np.add.at(flat.reshape(-1), (starts + index).ravel(), values.ravel())
    else:
        for row in np.ndindex(flat.shape[:-1]):
            np.add.at(flat[row], index, values[row])
    return flat
