"""Lets a command reuse what earlier ones compiled."""

import os
import tempfile
from pathlib import Path

import jax

from jaxllm.cli.terminal import tell


def turn_on() -> None:
    """JAX's own settings win."""
    if jax.config.jax_compilation_cache_dir or not jax.config.jax_enable_compilation_cache:
        return
    try:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jaxllm"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except (OSError, RuntimeError) as error:
        tell(f"Compilations are not kept ({error}); JAX_COMPILATION_CACHE_DIR can name a folder.")
        return
    jax.config.update("jax_compilation_cache_dir", str(folder))
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
