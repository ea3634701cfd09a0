"""`python -m jaxllm` is the `jaxllm` command."""

from jaxllm.cli import main

main()
