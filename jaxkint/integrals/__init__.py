"""Integrals, and risks under covariate shift, from points of unknown density."""
