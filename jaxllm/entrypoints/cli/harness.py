"""`jaxllm lm-eval`: lm-eval's own command line, which cannot find a model by itself."""

import importlib
import sys

import click


@click.command("lm-eval", context_settings={"ignore_unknown_options": True}, add_help_option=False)
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def harness(arguments: tuple[str, ...]) -> None:
    """Run lm-evaluation-harness, with `--model jaxllm` among its models."""
    try:
        importlib.import_module("jaxllm.entrypoints.lm_eval")
    except ModuleNotFoundError as error:
        raise ValueError(f"{error}; this command needs the extra lm-eval") from None
    sys.argv = ["lm-eval", *arguments]
    importlib.import_module("lm_eval.__main__").cli_evaluate()
