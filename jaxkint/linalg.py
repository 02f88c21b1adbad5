"""Factorisations of small matrices, for NumPy or JAX arrays. Failure gives NaN in both."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jax import Array, lax

from jaxkint.batching import one_at_a_time
from jaxkint.loops import every_blas_thread, one_blas_thread
from jaxkint.numerics import Numbers, matmul, namespace, pad_rows, safe_divide

# Smaller matrices are factored before another thread has woken.
_ROWS_FOR_THREADS = 1000


def _for_either_array(function: Callable[..., Numbers]) -> Callable[..., Numbers]:
    """Pass `function` the array module, and make ``vmap`` loop over it.

    On a CPU, each batched LAPACK call waits for XLA's thread pool from inside it. As many at once
    as there are cores wait for ever (jaxlib 0.10).
    """

    @functools.wraps(function)
    def run(*arrays: Numbers, **options: Any) -> Numbers:
        if namespace(arrays) is jnp:
            traced = functools.partial(function, jnp, **options)
            return jax.custom_batching.sequential_vmap(lambda given: traced(*given))(arrays)
        try:
            return function(np, *arrays, **options)
        except np.linalg.LinAlgError:
            return np.full_like(arrays[-1], np.nan)

    return run


@_for_either_array
def cholesky(xp: Any, matrix: Numbers) -> Numbers:
    """The lower triangular root."""
    return xp.linalg.cholesky(matrix)


@_for_either_array
def solve_lower(xp: Any, factor: Numbers, right: Numbers, *, transposed: bool = False) -> Numbers:
    """Solve with a lower triangular matrix, or with its transpose."""
    linalg: Any = scipy.linalg if xp is np else jax.scipy.linalg
    return linalg.solve_triangular(factor, right, int(transposed), True, check_finite=False)


@_for_either_array
def inverse_root(xp: Any, matrix: Numbers) -> Numbers:
    """The lower triangular R for which ``R.T @ R`` is the inverse. It overwrites NumPy's input."""
    if xp is jnp:
        factor = jnp.linalg.cholesky(matrix)
        return jax.scipy.linalg.solve_triangular(factor, jnp.eye(len(matrix)), lower=True)
    # LAPACK counts by columns, so the transpose needs no copy.
    with _threads_for(matrix):
        factor, failed = scipy.linalg.lapack.dpotrf(matrix.T, overwrite_a=True)
        if failed:
            raise np.linalg.LinAlgError
        return scipy.linalg.lapack.dtrtri(factor, overwrite_c=True)[0].T


def inverse_from_root(root: Numbers) -> Numbers:
    """``root.T @ root``, which LAPACK does in a third of the time for a triangle."""
    if namespace(root) is jnp:
        return matmul(root.T, root)
    with _threads_for(root):
        half = scipy.linalg.lapack.dlauum(root.T)[0]
    whole = half.T + half
    whole[np.diag_indices_from(whole)] /= 2
    return whole


def add_diagonal(matrix: Numbers, diagonal: Numbers) -> Numbers:
    """A NumPy matrix is changed in place."""
    if namespace(matrix, diagonal) is jnp:
        return matrix + jnp.diag(diagonal)
    matrix[np.diag_indices_from(matrix)] += diagonal
    return matrix


def solve_positive(matrix: Array, right: Array) -> Array:
    """Solve a positive definite system of a few hundred rows, by block Gauss-Jordan steps.

    LAPACK would wake a second thread pool, whose spinning halves XLA's speed for 0.1 s after.
    """
    # Batched LAPACK calls can wait for each other for ever.
    n, block, invert = len(matrix), 16, one_at_a_time(jnp.linalg.inv)
    size = -(-n // block) * block
    padded = jnp.eye(size, dtype=matrix.dtype).at[:n, :n].set(matrix)

    def eliminate(k: Array, table: Array) -> Array:
        rows = lax.dynamic_slice_in_dim(table, k * block, block, axis=0)
        rows = matmul(invert(lax.dynamic_slice_in_dim(rows, k * block, block, 1)), rows)
        table -= matmul(lax.dynamic_slice_in_dim(table, k * block, block, axis=1), rows)
        return lax.dynamic_update_slice_in_dim(table, rows, k * block, axis=0)

    table = jnp.concatenate([padded, pad_rows(right, size)], axis=1)
    return lax.fori_loop(0, size // block, eliminate, table)[:n, size:]


def triangular_factor(matrix: Numbers) -> Numbers:
    """The R of a tall matrix's QR factorisation, up to the signs of its rows.

    It wakes none of LAPACK's threads, whose spinning would halve the speed of the next sum.
    """
    if namespace(matrix) is np:
        with one_blas_thread():
            return np.linalg.qr(matrix, mode="r")

    def remove_column(columns: Numbers, k: Numbers) -> tuple[Numbers, Numbers]:
        direction = safe_divide(columns[k], jnp.linalg.norm(columns[k]))
        along = matmul(columns, direction) * (jnp.arange(len(columns)) >= k)
        return columns - along[:, None] * direction, along

    return lax.scan(remove_column, matrix.T, jnp.arange(matrix.shape[1]))[1]


def _threads_for(matrix: np.ndarray) -> contextlib.AbstractContextManager:
    return every_blas_thread() if len(matrix) >= _ROWS_FOR_THREADS else contextlib.nullcontext()


@_for_either_array
def solve(xp: Any, matrix: Numbers, right: Numbers) -> Numbers:
    """Solve a system, or each of a stack of them."""
    if xp is np or matrix.ndim == 2:
        return xp.linalg.solve(matrix, right)
    return jax.vmap(solve)(matrix, right)


@_for_either_array
def eigenvectors(xp: Any, symmetric: Numbers) -> Numbers:
    """As rows, from the largest eigenvalue down."""
    return xp.linalg.eigh(symmetric)[1].T[::-1]


@_for_either_array
def nearest_rotation(xp: Any, matrix: Numbers) -> Numbers:
    """The orthogonal factor of a square matrix."""
    left, _, right = xp.linalg.svd(matrix)
    return left @ right
