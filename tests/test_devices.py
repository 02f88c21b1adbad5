import re
import socket
import subprocess
import sys
from pathlib import Path

import dense
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from jax.experimental.pallas import mosaic_gpu

import jaxkint as jk
from jaxkint.sums import hopper

SCRIPT = [sys.executable, str(Path(__file__).with_name("on_a_mesh.py"))]


def phi(point):
    return jnp.exp(-jnp.sum(point**2))


JOBS = {
    "default in a box": (2000, lambda x: jk.integrate(phi, x, bounds=(0, 1)).stderr),
    "default on cells": (100_000, lambda x: jk.integrate(phi, x).stderr),
    "gradient": (20_000, jax.grad(lambda x: jk.integrate(phi, x, method=jk.LeaveOneOut()).value)),
    "grid": (100_000, lambda x: jk.loo_density(x, 0.1)),
    "decompose": (500, lambda x: jk.decompose(phi, x, dist.Normal(), 0.3, support=None).W),
    "shift": (
        500,
        lambda x: jk.region_risk(x, jk.shift_weights(x, x), x[:3], 0.5, method=jk.PlugIn()).value,
    ),
}


@pytest.mark.parametrize("job", JOBS)
def test_lowers_for_accelerators_at_full_precision(job, monkeypatch):
    monkeypatch.setattr(hopper, "_is_default_device", lambda: False)
    n, function = JOBS[job]
    exported = jax.export.export(jax.jit(function), platforms=["cuda", "tpu"])(jnp.ones((n, 2)))
    products = re.findall(r"stablehlo\.dot_general.*", exported.mlir_module())
    assert products
    assert [line for line in products if "HIGHEST" not in line] == []


@pytest.mark.parametrize("x64", [False, True])
def test_the_kernel_for_hopper_gpus_lowers(x64, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(hopper, "_is_default_device", lambda: True)

    def lowered(kernel):
        sweep = jax.jit(jax.vmap(lambda x, h: jk.loo_density(x, h, kernel=kernel), (None, 0)))
        arguments = jnp.ones((777, 3), "float32"), jnp.ones(5, "float32")
        checks = [jax.export.DisabledSafetyCheck.custom_call("mosaic_gpu_v2")]
        return jax.export.export(sweep, platforms=["cuda"], disabled_checks=checks)(*arguments)

    with jax.enable_x64(x64):
        assert "mosaic_gpu" in lowered(jk.Gaussian()).mlir_module()
        assert "mosaic_gpu" not in lowered(jk.Gaussian(4)).mlir_module()


def test_the_kernel_for_hopper_gpus_in_the_interpreter(rng, monkeypatch):
    # Several tiles, shares and runs, each with padding.
    for name, value in {"_RUN": 4, "_MAX_ROWS": 2, "_BLOCKS": 8}.items():
        monkeypatch.setattr(hopper, name, value)
    at, x, weights = (rng.random(shape, "float32") for shape in [(2, 300, 2), (11, 2), (11, 3)])
    widths = np.float32(rng.uniform(0.3, 1, (300, 1)) * [1, 2])
    skipped = np.sort(rng.integers(11, size=300, dtype="int32"))
    with mosaic_gpu.force_gpu_interpret_mode():
        sums = jax.vmap(lambda at: hopper.gaussian_sum(at, 1 / widths, skipped, x, weights))(at)
    matrix = dense.KERNELS["gaussian"][1]((at[:, :, None] - x) / widths[:, None])
    matrix[:, np.arange(300), skipped] = 0
    np.testing.assert_allclose(sums, matrix @ weights, rtol=1e-5)


@pytest.mark.slow
def test_four_simulated_devices():
    subprocess.run(SCRIPT, check=True, timeout=300)


@pytest.mark.slow
def test_two_processes_on_loopback():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    processes = [subprocess.Popen([*SCRIPT, port, rank]) for rank in "01"]
    try:
        assert [process.wait(timeout=300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
            process.wait()
