"""Machines that are not ours, as JAX describes them, and JAX's stricter settings."""

import dataclasses
import functools
import types

import jax
import numpy as np
import psutil
import pytest

import jaxllm
from jaxllm import cgroups, devices, memory
from jaxllm.core import uncached
from jaxllm.engine.options import EngineOptions
from jaxllm.engine.sizing import choose_limits
from jaxllm.layers import uncached_attention
from tests import models

GIB = 2**30


def card(**fields):
    return types.SimpleNamespace(platform="gpu", memory_stats=lambda: None, **fields)


def test_an_allocator_without_statistics_gets_a_share_of_the_device(monkeypatch):
    monkeypatch.setattr(devices, "default_device", lambda: card(device_memory_bytes_limit=8 * GIB))
    assert memory.memory_bytes() == 6 * GIB
    with pytest.raises(ValueError, match=r"has 6\.0 GiB.* XLA_CLIENT_MEM_FRACTION sets the share"):
        memory.check_weights_fit(8 * GIB, 8 * GIB, "float16", {}, sharded=False)


V1, V2 = "cgroup cgroup rw,memory", "cgroup2 cgroup2 rw,nsdelegate"
V1_LIMIT, JOB = "memory.limit_in_bytes", "slurm/job_7"
# The process's groups, the root and type of the mount, and the files under it.
CGROUPS = {
    "a container": ("0::/", "/", V2, {"memory.max": GIB, "other/memory.max": 1}),
    "a container in v1": ("4:memory:/docker/a\n0::/", "/docker/a", V1, {V1_LIMIT: GIB}),
    "a job in a container": ("4:memory:/docker/a/job", "/docker/a", V1, {f"job/{V1_LIMIT}": GIB}),
    "a service": ("0::/a.slice/b:c", "/", V2, {"a.slice/b:c/memory.high": GIB}),
    "a step of a job": (
        f"0::/{JOB}/step_0",
        "/",
        V2,
        {f"{JOB}/step_0/memory.max": "max", f"{JOB}/memory.max": GIB, "slurm/memory.max": 2 * GIB},
    ),
    "a step of a job in v1": (
        f"5:cpu,cpuacct:/other\n4:memory:/{JOB}/step_0\n0::/other",
        "/",
        V1,
        {f"{JOB}/step_0/{V1_LIMIT}": 2**63, f"{JOB}/{V1_LIMIT}": GIB, f"other/{V1_LIMIT}": 1},
    ),
}


@pytest.mark.parametrize("name", CGROUPS)
def test_a_cgroup_limits_the_cpus_memory(monkeypatch, tmp_path, name):
    groups, root, kind, files = CGROUPS[name]
    monkeypatch.setattr(cgroups, "PROCESS", tmp_path)
    with jax.default_device("cpu"):
        assert memory.memory_bytes() == psutil.virtual_memory().total  # as without Linux
        (tmp_path / "cgroup").write_text(f"{groups}\n")
        (tmp_path / "mountinfo").write_text(
            "1 0 8:1 / / rw - ext4 /dev/sda1 rw\n"
            f"2 1 0:9 /elsewhere {tmp_path}/unrelated rw - {kind}\n"
            f"3 1 0:9 {root} {tmp_path}/mount rw shared:4 - {kind}\n"
        )
        for file, limit in files.items():
            (path := tmp_path / "mount" / file).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{limit}\n")
        assert memory.memory_bytes() == GIB


def test_xla_serves_an_amd_card(monkeypatch, params):
    amd = card(compute_capability="gfx942", device_kind="AMD Instinct MI300X")
    tokens = models.prompts(12, 12)
    expected = jaxllm.forward(params, tokens, backend="xla")
    monkeypatch.setattr(uncached_attention, "default_device", lambda: amd)
    with pytest.warns(UserWarning, match="needs an NVIDIA GPU from Ampere on, not AMD"):
        np.testing.assert_array_equal(jaxllm.forward(params, tokens), expected)
    scores = [jaxllm.score(params, tokens, [12, 9], backend=name) for name in ("auto", "xla")]
    np.testing.assert_array_equal(*scores)
    assert devices.GRAPHS not in devices.compiler_options(amd, 1)


def test_an_h100_runs_as_many_steps_in_a_launch_as_keep_a_request_waiting_25_ms(monkeypatch):
    h100 = card(compute_capability="9.0", device_memory_bytes_limit=80 * GIB)
    monkeypatch.setattr(devices, "default_device", lambda: h100)

    def steps(name, requests):
        limits = choose_limits(models.abstract(jaxllm.Config.named(name)), EngineOptions())
        return limits.num_steps(requests, slots=1024 * requests)

    # Two launches may be ahead of a request. These steps take about 1.4, 5.7 and 9 ms.
    assert 2 <= steps("llama-3.2-1b", 1) <= (25 + 1.4) / (2 * 1.4)
    assert (steps("llama-3.1-8b", 1), steps("llama-3.1-8b", 64)) == (2, 1)


@pytest.mark.parametrize(
    ("changes", "dtype", "needs"),
    [
        ({}, "float32", "a 16-bit type"),
        ({"head_dim": 256}, "bfloat16", "a head size that is a multiple of 8 up to 128"),
        ({"attn_logit_softcapping": 50.0}, "bfloat16", "scores without a soft cap"),
    ],
)
def test_what_cudnn_cannot_serve_on_an_a100(monkeypatch, changes, dtype, needs):
    monkeypatch.setattr(
        uncached_attention, "default_device", lambda: card(compute_capability="8.0")
    )
    llama = jaxllm.Config.named("llama-3.1-8b")
    choose = functools.partial(uncached_attention.choose_attention, packed=False, score_mod=False)
    assert choose("auto", llama, jax.numpy.dtype("bfloat16")) == "cudnn"
    config = dataclasses.replace(llama, **changes)
    with pytest.raises(ValueError, match=needs):
        choose("cudnn", config, jax.numpy.dtype(dtype))


def test_on_hopper_a_score_function_costs_the_other_ops_no_kernel(monkeypatch):
    for module in (uncached, uncached_attention):
        monkeypatch.setattr(module, "default_device", lambda: card(compute_capability="9.0"))
    params = models.with_fading(models.abstract(jaxllm.Config.named("llama-3.2-1b")))
    settings = uncached.Settings.checked(params, False, None, "auto", packed=False)
    assert (settings.attention_backend, settings.gradient_backend) == ("auto", "mosaic")
