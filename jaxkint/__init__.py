"""Integrals, posterior expectations and model evidence from the sample you already have."""

from jaxkint import plot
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
from jaxkint.shift import region_risk, shift_weights
from jaxkint.smoothing import kernel_sum, loo_density
from jaxkint.status import AccuracyWarning, Flag, Status
from jaxkint.theory import bounds
from jaxkint.theory.decomposition import Decomposition, decompose
from jaxkint.theory.problems import Problem, catalogue
from jaxkint.theory.rates import fit_rates
from jaxkint.theory.selection import BandwidthChoice, select_bandwidth
from jaxkint.theory.study import study

__all__ = [
    "AccuracyWarning",
    "Balanced",
    "BandwidthChoice",
    "Corrected",
    "Decomposition",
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
    "Problem",
    "ProductKernel",
    "Quadrature",
    "Radial",
    "Rectangular",
    "Status",
    "bounds",
    "catalogue",
    "compare",
    "decompose",
    "fit_rates",
    "from_draws",
    "from_model",
    "from_numpyro",
    "integrate",
    "kernel_sum",
    "loo_density",
    "plot",
    "quadrature",
    "region_risk",
    "select_bandwidth",
    "shift_weights",
    "study",
]
