"""`jaxllm generate`"""

import functools
import sys
from typing import Any

import click

from jaxllm.checkpoint.load import load
from jaxllm.engine.api import precompile, stream
from jaxllm.entrypoints.cli import flags
from jaxllm.entrypoints.cli.terminal import printable


@flags.add(flags.LOADING, flags.SAMPLING, flags.ENGINE)
@click.command(epilog=flags.MODEL_HELP)
@click.argument("model")
@click.argument("prompt")
@click.option("--chat", is_flag=True, help="Send the prompt as a user's message.")
def generate(model: str, prompt: str, chat: bool, quiet: bool, **given: Any) -> None:
    """Continue one prompt, printing the text as it comes.

    A PROMPT of - is read from standard input.
    """
    loading, sampling = flags.loading(given), flags.sampling(given)
    engine = flags.engine(given, quiet)
    if not (text := sys.stdin.read() if prompt == "-" else prompt):
        raise ValueError("the prompt is empty")
    asked = [{"role": "user", "content": text}] if chat else text
    compile_ = functools.partial(precompile, prompt=asked, **sampling, **engine)
    params = load(model, **loading, progress=not quiet, meanwhile=compile_)
    for piece in stream(params, asked, **sampling, **engine, progress=not quiet):
        print(printable(piece) if sys.stdout.isatty() else piece, end="", flush=True)
    print()
