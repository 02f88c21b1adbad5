"""Integrals, posterior expectations and model evidence from the sample you already have."""

from jaxkint import plot
from jaxkint.integrals.integrate import average, integrate
from jaxkint.integrals.quadrature import Quadrature, quadrature
from jaxkint.integrals.shift import region_risk, shift_weights
from jaxkint.integrals.surrogate.method import Surrogate
from jaxkint.kernels import Epanechnikov, Gaussian, Kernel, ProductKernel, Radial, Rectangular
from jaxkint.posterior.comparison import compare
from jaxkint.posterior.constructors import from_draws, from_model, from_numpyro, from_pymc
from jaxkint.posterior.posterior import Posterior
from jaxkint.posterior.transport.growth import Transport
from jaxkint.results.estimate import Estimate
from jaxkint.results.status import AccuracyWarning, Flag, Status
from jaxkint.sums.density import kernel_sum, loo_density
from jaxkint.theory import bounds
from jaxkint.theory.decomposition import Decomposition, decompose
from jaxkint.theory.problems import Problem, catalogue
from jaxkint.theory.rates import fit_rates
from jaxkint.theory.selection import BandwidthChoice, select_bandwidth
from jaxkint.theory.study import study
from jaxkint.weights.balanced import Balanced
from jaxkint.weights.baselines import ImportanceSampling, MonteCarlo
from jaxkint.weights.custom import CustomMethod
from jaxkint.weights.paper import Corrected, LeaveOneOut, PlugIn

__all__ = [
    "AccuracyWarning",
    "Balanced",
    "BandwidthChoice",
    "Corrected",
    "CustomMethod",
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
    "Surrogate",
    "Transport",
    "average",
    "bounds",
    "catalogue",
    "compare",
    "decompose",
    "fit_rates",
    "from_draws",
    "from_model",
    "from_numpyro",
    "from_pymc",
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
