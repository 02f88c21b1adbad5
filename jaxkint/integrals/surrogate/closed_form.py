"""The integral of a fitted model under a target."""

import math
from typing import NamedTuple

import numpy as np

from jaxkint.integrals.surrogate.extrapolation import past_the_data
from jaxkint.integrals.surrogate.regression import WELL_FITTED, SurrogateFit
from jaxkint.integrals.targets import Box, Cloud, Target
from jaxkint.loops import each
from jaxkint.numerics import Numbers, held, namespace, safe_divide


class Exact(NamedTuple):
    """In the units of the fit."""

    value: Numbers
    weights: Numbers  # (m,), with which it sums the fitted values
    variance: Numbers  # under the process, given those values
    misplaced: Numbers  # the error from the target's nodes, and from its mass past the data


def model_mean(fit: SurrogateFit, target: Target) -> Numbers:
    """The integral alone, in the units of the values."""
    if isinstance(target, Cloud):
        target = _within_span(fit, target)[0]
        fitted = fit.predict(target.nodes.reshape(-1, target.nodes.shape[-1]))
        return fit.level + fit.scale * (fitted @ target.weights.ravel())
    integrals = fit.process.integrals(fit.inputs, fit.process.chart.rule(target))[0]
    return fit.level + fit.scale * (integrals @ fit.alpha)


def integrate_exactly(fit: SurrogateFit, target: Target) -> Exact:
    """The integral, with what its error bar needs."""
    xp, process = namespace(fit.alpha), fit.process
    if isinstance(target, Cloud):
        target, withheld = _within_span(fit, target)
        each_set = sum_covariances(fit, target.nodes, target.weights)
        integrals, values = each_set.sum(0), each_set @ fit.alpha
        misplaced = withheld if target.is_sample else values.std(ddof=1) * math.sqrt(len(values))
        # All pairs of nodes would cost too much, and one set shows the same gaps.
        first, weights = (part[0] / target.weights[0].sum() for part in (each_set, target.weights))
        nodes = process.inputs(target.nodes[0], weights != 0)
        prior = weights @ process.apply(nodes, nodes, weights)
    else:
        rule = process.chart.rule(target)
        first, prior = integrals, _ = process.integrals(fit.inputs, rule)
        misplaced = rule.missed * xp.where(fit.opened.any(), abs(integrals @ fit.alpha), 1)
    explained = ((fit.root @ first) ** 2).sum()
    # Less than this of the difference is rounding.
    variance = xp.maximum(prior * (1 - 32 * np.finfo(float).eps) - explained, 0)
    if not isinstance(target, Box):
        further, error = past_the_data(fit, target)
        integrals, misplaced = integrals + further, xp.hypot(misplaced, error)
    return Exact(integrals @ fit.alpha, fit.solve(integrals), variance, misplaced)


def _within_span(fit: SurrogateFit, target: Cloud) -> tuple[Cloud, Numbers]:
    """Shrink the weight of each row of a sample at which the model leaves the span of the values.

    One outlying row of a table could otherwise decide the mean. A closer fit may go further.
    The model may yet be right there, so what this takes off the mean is also an error.
    """
    if not target.is_sample:
        return target, np.zeros(())
    fitted = fit.predict(held(target.nodes).reshape(-1, target.nodes.shape[-1]))
    margin = (fit.span[1] - fit.span[0]) * WELL_FITTED / (fit.misfit + np.finfo(float).eps)
    beyond = fitted - fitted.clip(fit.span[0] - margin, fit.span[1] + margin)
    shares = 1 - safe_divide(beyond, fitted).reshape(target.weights.shape)
    withheld = abs(beyond) @ target.weights.ravel()
    return Cloud(target.nodes, target.weights * shares, is_sample=True), withheld


def sum_covariances(fit: SurrogateFit, nodes: Numbers, weights: Numbers) -> Numbers:
    """For each set of weighted nodes, and each fitted row."""

    def one(nodes: Numbers, weights: Numbers) -> Numbers:
        return fit.process.apply(fit.inputs, fit.process.inputs(nodes, weights != 0), weights)

    return each(one, nodes, weights, label="surrogate")
