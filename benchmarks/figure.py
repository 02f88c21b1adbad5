"""Draw the figure of the README: error against n, for the default and three others."""

from pathlib import Path

import jax
import numpyro.distributions as dist
from jax.scipy.stats import norm

import jaxkint as jk


def banana(point):
    """Neither a Gaussian nor a product, as the model would fit those exactly."""
    return norm.pdf(point[0], 0, 0.6) * norm.pdf(point[1], 0.4 * point[0] ** 2, 0.5)


if __name__ == "__main__":
    problem = jk.Problem(banana, dist.Normal().expand([2]).to_event(1), 1.0, None)
    methods = {
        "jaxkint": jk.Surrogate(),
        "its weights alone": jk.Balanced(),
        "the paper's estimator": jk.LeaveOneOut(),
        "importance sampling, density known": jk.ImportanceSampling(problem.density),
    }
    data = jk.study(
        jax.random.key(0),
        problem,
        sizes=[250, 500, 1000, 2000],
        replicates=20,
        methods=methods,
    )
    ax = jk.plot.error_by_size(data)
    ax.set_title("A banana-shaped density, from normal points in two dimensions")
    ax.figure.savefig(Path(__file__).parents[1] / "docs" / "error_by_size.png", dpi=110)
