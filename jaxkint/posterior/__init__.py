"""Better expectations and the model evidence from posterior draws.

The model and the kernel sums run in JAX. The small linear algebra runs once on the host, in
float64 whatever JAX is set to: it needs the digits, and compiling it would take longer.
"""
