"""`jaxllm chat`"""

import contextlib
import importlib
import sys
from typing import Any

import click

from jaxllm import progress
from jaxllm.engine.engine import Engine
from jaxllm.entrypoints.cli import flags
from jaxllm.entrypoints.cli.terminal import printable, tell
from jaxllm.outputs import Update

CONTROLS = "/reset forgets the history, Ctrl-C cuts a reply, Ctrl-D or /exit leaves."


@flags.add(flags.LOADING, flags.SAMPLING, flags.ENGINE)
@click.command(help=f"Talk to a model. {CONTROLS}", epilog=flags.MODEL_HELP)
@click.argument("model")
@click.option("--system", help="A system message.")
def chat(model: str, system: str | None, quiet: bool, **given: Any) -> None:
    loading, sampling = flags.loading(given), flags.sampling(given)
    options = flags.engine(given, quiet)
    if options.get("cache_layout") != "contiguous" and not options.get("batch_invariant"):
        options.setdefault("page_size", 16)  # only full pages are reused, and turns are short
    options.setdefault("max_batch_size", 1)
    params = flags.load_for_engine(model, loading, options, quiet, first_step=(1, 1))
    if params.tokenizer is None or params.tokenizer.chat_template is None:
        raise ValueError(f"{model} has no chat template; use an instruct model, or jaxllm generate")
    engine = Engine(params, **options)
    opening = [{"role": "system", "content": system}] if system else []
    history = opening
    if interactive := sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            importlib.import_module("readline")  # gives `input` its line editing

    while True:
        try:
            line = input("> " if interactive else "").strip()
        except EOFError:
            return
        except KeyboardInterrupt:
            if not interactive:
                raise
            tell("\nCtrl-D or /exit leaves.")
            continue
        if line in ("/exit", "/quit"):
            return
        if line == "/reset":
            history = opening
        elif line == "/help":
            tell(CONTROLS)
        elif line:
            asked = [*history, {"role": "user", "content": line}]
            try:
                reply = _reply(engine, engine.add(asked, **sampling), quiet)
            except ValueError as error:
                tell(f"error: {error}. The message was not sent; /reset forgets the history.")
            else:
                history = [*asked, {"role": "assistant", "content": reply}] if reply else history


def _reply(engine: Engine, request: int, quiet: bool) -> str:
    """Prints the reply as it comes, and returns it."""
    updates: list[Update] = []
    try:
        with progress.task("Reading", None, False if quiet else None):
            while not updates:
                updates = engine.step()
        print(printable(updates[0].text), end="", flush=True)
        while engine.busy:
            for update in engine.step(max_steps=None):
                updates.append(update)
                print(printable(update.text), end="", flush=True)
    except KeyboardInterrupt:
        engine.cancel(request)
        while engine.busy:
            engine.step()
    print(flush=True)
    if not quiet and updates and (done := updates[-1].completion):
        cut = "; cut at --max-new-tokens or the context" if done.finish_reason == "length" else ""
        tell(
            f"[{len(done.prompt_token_ids)} tokens in, {done.cached_tokens} reused, "
            f"{len(done.token_ids)} out{cut}]"
        )
    return "".join(update.text for update in updates)
