"""`jaxllm batch`"""

import itertools
import sys
import time
from pathlib import Path
from typing import Any

import click

from jaxllm import progress
from jaxllm.checkpoint.load import check_that_it_fits
from jaxllm.checkpoint.source import open_folder
from jaxllm.engine.engine import Engine
from jaxllm.engine.limits import power_of_two
from jaxllm.engine.sizing import defaults
from jaxllm.entrypoints.batch.digests import Digests, adapter_fingerprint, fingerprint
from jaxllm.entrypoints.batch.job import run_rows
from jaxllm.entrypoints.batch.output import open_output
from jaxllm.entrypoints.cli import flags, policies
from jaxllm.entrypoints.cli.terminal import tell
from jaxllm.prompt_files.rows import Rows

SOME_ROWS_FAILED = 1

TYPICAL_PROMPT = 32  # tokens, from which the size of the first step is guessed


@flags.add([flags.ENCODING], flags.LOADING, flags.SAMPLING, flags.ENGINE)
@click.command(epilog=flags.MODEL_HELP)
@click.argument("model")
@click.argument("source", metavar="IN", type=Path)
@click.option(
    "--output", "-o", "out", type=Path, required=True, help="The JSON Lines file to write."
)
@click.option("--resume", is_flag=True, help="Continue an output file.")
@click.option("--overwrite", is_flag=True, help="Replace an output file.")
@click.option("--ignore-unknown", is_flag=True, help="Skip fields that jaxllm does not know.")
def batch(
    model: str,
    source: Path,
    out: Path,
    resume: bool,
    overwrite: bool,
    ignore_unknown: bool,
    encoding: str | None,
    quiet: bool,
    **given: Any,
) -> None:
    """Complete a file of prompts. The exit status is 1 if some rows got an error.

    IN is JSON Lines, a JSON array, CSV, TSV or .txt, and may be compressed.
    """
    loading, sampling = flags.loading(given), flags.sampling(given)
    options = flags.engine(given, quiet)
    if resume and overwrite:
        raise ValueError("--resume keeps the output and --overwrite drops it; give one")
    listed = Rows(source, ignore_unknown, encoding)
    if out.exists() and out.samefile(source):
        raise ValueError(f"{out} is the input file; write the output elsewhere")

    with open_output(out, may_exist=resume or overwrite) as output:
        rows = iter(listed)
        if not (first := next(rows, None)):
            raise ValueError(f"{source} holds no rows")
        rows = itertools.chain([first], rows)
        digests = _digests(model, loading, sampling, options, quiet)
        if resume:
            output.skip_done(rows, digests)
        if first := next(rows, None):
            left = None if listed.count is None else listed.count - output.rows
            most = defaults().max_batch_size
            options.setdefault("max_batch_size", min(power_of_two(left or most, 8), most))
            requests = min(left or most, 2 * options["max_batch_size"])
            first_step = requests, requests * TYPICAL_PROMPT
            params = flags.load_for_engine(model, loading, options, quiet, first_step)
            engine = Engine(params, **options)
            steps = run_rows(
                engine, itertools.chain([first], rows), sampling, options["max_batch_size"]
            )
            with progress.task("Generating", left, not quiet) as advance:
                start, rate = time.monotonic(), 0.0
                for results in steps:
                    for row, result in results:
                        output.write(result | {"digest": digests.of(row)})
                    rate = engine.stats.generated_tokens / (time.monotonic() - start)
                    advance(len(results), f"{output.rows} rows, {rate:.0f} tokens/s")
            if not quiet:
                tell(f"Generated {engine.stats.generated_tokens} tokens at {rate:.0f} tokens/s.")

    if output.errors:
        tell(f'{output.errors} of {output.rows} rows failed; see their "error" in {out}.')
        sys.exit(SOME_ROWS_FAILED)
    if not quiet:
        tell(f"{out} holds all {output.rows} rows.")


def _digests(
    model: str, loading: flags.Values, sampling: flags.Values, options: flags.Values, quiet: bool
) -> Digests:
    settings: list[Any] = [sampling]
    if policy := options.get("sparse"):
        settings.append(policies.describe(policy))
    if options.get("batch_invariant"):
        settings.append("batch_invariant")
    if quantize := loading.get("quantize"):
        settings.append(quantize)
    if adapter := loading.get("adapter"):
        settings.append(adapter_fingerprint(open_folder(adapter, None, None, not quiet)))
    folder = open_folder(model, loading.get("revision"), loading.get("subfolder"), not quiet)
    check = check_that_it_fits(*map(loading.get, ("dtype", "mesh", "quantize")))
    with progress.task("Reading the checkpoint", None, not quiet):
        return Digests(Path(model).absolute().name, fingerprint(folder, check), settings)
