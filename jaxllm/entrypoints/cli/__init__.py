"""The `jaxllm` command."""

import click

from jaxllm.entrypoints.cli import batch, bench, chat, convert, evaluate, generate, harness, serve
from jaxllm.entrypoints.cli.terminal import run

app = click.Group(
    "jaxllm",
    [
        generate.generate,
        chat.chat,
        batch.batch,
        convert.convert,
        bench.bench,
        evaluate.evaluate,
        harness.harness,
        serve.serve,
    ],
    help="Llama inference in JAX.",
    context_settings={"show_default": True, "max_content_width": 100},
)
click.version_option(package_name="jaxllm")(app)


def main() -> None:
    run(app)
