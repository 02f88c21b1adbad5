"""Draw the figure of the README: error against n, for the default and three others."""

from pathlib import Path

import jax

import jaxkint as jk

if __name__ == "__main__":
    problem = jk.catalogue(2)["gaussian"]
    methods = {
        "jaxkint": jk.Surrogate(),
        "its weights alone": jk.Balanced(),
        "the paper's estimator": jk.LeaveOneOut(),
        "importance sampling, density known": jk.ImportanceSampling(problem.density),
    }
    data = jk.study(
        jax.random.key(0),
        problem,
        sizes=[250, 500, 1000, 2000, 4000],
        replicates=20,
        methods=methods,
    )
    ax = jk.plot.error_by_size(data)
    ax.set_title("A Gaussian bump, from normal points in two dimensions")
    ax.figure.savefig(Path(__file__).parents[1] / "docs" / "error_by_size.png", dpi=110)
