"""Traces and lowers a function in another process, since Python does only one of those at a time.

That process never opens the GPU, so it takes none of its memory. It uses `jax.export`.
"""

import contextlib
import functools
import gc
import os
import pickle
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax import export

from jaxllm import devices
from jaxllm.programs import keys
from pallas_kernels import backends

MOST_PROCESSES = 8
FEWEST_CORES = 8
PATIENCE = 120  # seconds, after which a process counts as stuck
OWN_SETTINGS = ("jax_platforms", "jax_platform_name", "jax_default_device")  # of each process
KERNEL_CALL = export.DisabledSafetyCheck.custom_call("mosaic_gpu_v2")


class Job(NamedTuple):
    function: Callable[..., Any]
    args: tuple[Any, ...]  # their shapes and types
    static: dict[str, Any]
    device: backends.DeviceModel
    settings: dict[str, Any]
    source: str | None  # the digest of the sources and the versions


def pays() -> bool:
    """Starting a process takes three seconds, and only Mosaic's kernels take as long to lower."""
    hopper = backends.is_hopper(backends.default_device())
    return hopper and len(os.sched_getaffinity(0)) >= FEWEST_CORES


def exported(
    function: Callable[..., Any],
    args: tuple[Any, ...],
    static: dict[str, Any],
    give_up: Callable[[], bool],
) -> Callable[..., Any] | None:
    """A function that equals this one for such arguments, and takes little time to lower.

    None if this process must trace it, to raise its error, to give its warning or to use Triton.
    """
    shapes = jax.tree.map(lambda leaf: leaf.update(sharding=None), args)
    settings = {name: x for name, x in jax.config.values.items() if name not in OWN_SETTINGS}
    device = backends.DeviceModel.of(backends.default_device())
    job = Job(function, shapes, static, device, settings, keys.name_of(()))
    if not (result := _in_another_process(job, give_up)):
        return None
    serialized, out_tree = pickle.loads(result)
    flat = export.deserialize(serialized)
    devices.import_kernels()  # which registers what the program calls

    @functools.wraps(function)
    def call(*args: Any, **_: Any) -> Any:
        return jax.tree.unflatten(out_tree, flat.call(*jax.tree.leaves(args)))

    return call


def _in_another_process(job: Job, give_up: Callable[[], bool]) -> bytes | None:
    path = os.pathsep.join(entry for entry in sys.path if isinstance(entry, str))
    with tempfile.TemporaryFile() as given:
        pickle.dump(job, given)
        given.seek(0)
        process = subprocess.Popen(
            [sys.executable, "-P", "-c", f"import {__name__} as it; it.serve()"],
            stdin=given,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": path},
            start_new_session=True,  # Ctrl-C is for this process
        )
    deadline = time.monotonic() + PATIENCE
    while True:
        with contextlib.suppress(subprocess.TimeoutExpired):
            result, errors = process.communicate(timeout=0.1)
            break
        if give_up() or time.monotonic() > deadline:
            process.kill()
    if process.returncode and not give_up():
        reason = errors.decode(errors="replace").strip().rpartition("\n")[2]
        reason = reason or f"its status is {process.returncode}"
        warnings.warn(f"Compiling takes longer, as a second process failed: {reason}", stacklevel=1)
    return None if process.returncode else result


def serve() -> None:
    """Is the other process. It takes a job from standard input, and writes the result."""
    job: Job = pickle.load(sys.stdin.buffer)
    gc.disable()  # it would take an eighth of this short life
    backends.stand_in = job.device
    devices.import_kernels()
    for name in job.settings.keys() & jax.config.values.keys():
        jax.config.update(name, job.settings[name])
    if keys.name_of(()) != job.source:
        raise RuntimeError("jaxllm or JAX has changed since the first process imported it")
    jax.config.update("jax_export_ignore_forward_compatibility", True)
    warnings.simplefilter("error", UserWarning)
    with contextlib.suppress(Exception):  # the first process meets it too, where it can be seen
        sys.stdout.buffer.write(pickle.dumps(_serialized(job)))


def _serialized(job: Job) -> tuple[bytearray, jax.tree_util.PyTreeDef]:
    """Of a function on leaves, since `jax.export` stores only the trees that it knows."""
    (leaves, tree), out_trees = jax.tree.flatten(job.args), []

    def flat(*leaves: Any) -> list[Any]:
        args = jax.tree.unflatten(tree, leaves)
        results, out_tree = jax.tree.flatten(job.function(*args, **job.static))
        out_trees.append(out_tree)
        return results

    platform = "cuda" if job.device.platform == "gpu" else job.device.platform
    made = export.export(jax.jit(flat), platforms=[platform], disabled_checks=[KERNEL_CALL])(
        *leaves
    )
    return made.serialize(), out_trees[0]
