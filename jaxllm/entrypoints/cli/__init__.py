"""The `jaxllm` command."""

from collections import Counter

import click

from jaxllm.entrypoints.cli import batch, bench, chat, convert, evaluate, generate, harness, serve
from jaxllm.entrypoints.cli.terminal import run


class Commands(click.Group):
    """Refuses a flag that is given twice, of which click would keep the last in silence."""

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, command, rest = super().resolve_command(ctx, args)
        if command and not ctx.resilient_parsing:
            own = click.Context(command, ctx, name, **command.context_settings)
            _, _, given = command.make_parser(own).parse_args(list(rest))
            for flag, count in Counter(given).items():
                if count > 1 and not flag.multiple:
                    spellings = " / ".join(flag.opts + flag.secondary_opts)
                    raise ValueError(f"{spellings} is given {count} times; give it once")
        return name, command, rest


app = Commands(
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
    help="LLM inference in JAX.",
    context_settings={"show_default": True, "max_content_width": 100},
)
click.version_option(package_name="jaxllm")(app)


def main() -> None:
    run(app)
