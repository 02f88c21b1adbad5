"""Better expectations and the model evidence from posterior draws.

Between the sources and the tables, everything is a pure function of arrays, which runs under
``jit`` and ``vmap``. Given NumPy arrays it runs as it stands: see `jaxkint.loops`.
"""
