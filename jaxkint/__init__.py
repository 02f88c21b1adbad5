"""Integrals, posterior expectations and model evidence from the sample you already have."""

from jaxkint.estimate import Estimate
from jaxkint.kernels import Epanechnikov, Gaussian, Kernel, ProductKernel, Radial, Rectangular
from jaxkint.methods.balanced import Balanced
from jaxkint.methods.baselines import ImportanceSampling, MonteCarlo
from jaxkint.methods.paper import Corrected, LeaveOneOut, PlugIn
from jaxkint.posterior.draws import from_draws
from jaxkint.posterior.evidence import compare
from jaxkint.posterior.models import from_model, from_numpyro
from jaxkint.posterior.posterior import Posterior
from jaxkint.quadrature import Quadrature, integrate, quadrature
from jaxkint.smoothing import kernel_sum, loo_density
from jaxkint.status import AccuracyWarning, Flag, Status

__all__ = [
    "AccuracyWarning",
    "Balanced",
    "Corrected",
    "Epanechnikov",
    "Estimate",
    "Flag",
    "Gaussian",
    "ImportanceSampling",
    "Kernel",
    "LeaveOneOut",
    "MonteCarlo",
    "PlugIn",
    "Posterior",
    "ProductKernel",
    "Quadrature",
    "Radial",
    "Rectangular",
    "Status",
    "compare",
    "from_draws",
    "from_model",
    "from_numpyro",
    "integrate",
    "kernel_sum",
    "loo_density",
    "quadrature",
]
