"""`jaxllm serve`"""

import ipaddress
import socket
import sys
from typing import Any

import click

from jaxllm.checkpoint.load import load
from jaxllm.engine.engine import Engine
from jaxllm.entrypoints.cli import flags
from jaxllm.entrypoints.cli.terminal import tell
from jaxllm.entrypoints.server.replies import FORMATS
from jaxllm.grammars.constraint import vocabulary
from jaxllm.models.params import Params


@flags.add(flags.LOADING, flags.ENGINE)
@click.command(epilog=flags.MODEL_HELP)
@click.argument("model")
@click.option("--host", default="127.0.0.1", help="The address to listen on.")
@click.option("--port", type=click.IntRange(0, 65535), default=8000, help="0 takes a free one.")
@click.option(
    "--api-key", envvar="JAXLLM_API_KEY", show_envvar=True, help="Guards every route but /health."
)
@click.option("--served-model-name", help="The model's name in the API, if not MODEL.")
@click.option(
    "--tool-format",
    type=click.Choice([name for name in FORMATS if name]),
    help="How the model writes a tool call. By default, its chat template decides.",
)
@click.option(
    "--max-queued",
    type=flags.POSITIVE,
    default=4096,
    help="The most sequences that run or wait.",
)
def serve(
    model: str,
    host: str,
    port: int,
    api_key: str | None,
    served_model_name: str | None,
    tool_format: str | None,
    max_queued: int,
    quiet: bool,
    **given: Any,
) -> None:
    """Serve a model with OpenAI's API."""
    try:
        from jaxllm.entrypoints.server.run import run
    except ModuleNotFoundError as error:
        raise ValueError(f"{error}; this command needs the extra serve") from None
    if api_key == "":
        raise ValueError("--api-key is empty; give a key, or leave the flag out")
    loading, options = flags.loading(given), flags.engine(given, quiet)
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with socket.create_server((host, port), family=family) as listener:
        address, port = listener.getsockname()[:2]
        if api_key is None and not ipaddress.ip_address(address).is_loopback:
            tell(f"warning: without --api-key, anyone who can reach {host} can use the server")
        url = f"http://{f'[{address}]' if ':' in address else address}:{port}"
        tell(f"Listening on {url}")

        def prepare(shapes: Params) -> None:
            Engine(shapes, **options).precompile()
            vocabulary(shapes)

        params = load(model, **loading, progress=not quiet, meanwhile=prepare)
        tell("Warming up. That compiles every size of step, which can take minutes.")
        healthy = run(
            params,
            listener,
            name=served_model_name or model,
            api_key=api_key,
            tool_format=tool_format,
            max_queued=max_queued,
            on_ready=lambda: tell("Ready."),
            **options,
        )
    if not healthy:
        sys.exit(1)
