"""A map from the posterior to a standard normal law, and its fit.

Points are columns here, ``(d, n)``, so that the long axis is the one that is vectorised. The map
is always float32: any map gives valid answers, and none is accurate to seven digits.
"""
