"""The logits of whole sequences, without a cache. They are differentiable."""

from typing import Any, Literal, Unpack, overload

from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxllm import arguments, inputs
from jaxllm.core import uncached
from jaxllm.core.outputs import Hidden, Logits
from jaxllm.core.uncached import Rows, Settings, Tokens
from jaxllm.inputs import check_tokens, integers
from jaxllm.layers.uncached_attention import UncachedBackend
from jaxllm.models.params import Params, without_text
from jaxllm.models.sharding import over_rows
from jaxllm.programs.program import Program
from pallas_kernels.promotion import standard_promotion


class _Options(uncached.Options, total=False):
    positions: Any
    inputs_embeds: Any


@overload
def forward(
    params: Params,
    tokens: Any = None,
    *,
    return_hidden: Literal[False] = False,
    **options: Unpack[_Options],
) -> Logits: ...
@overload
def forward(
    params: Params,
    tokens: Any = None,
    *,
    return_hidden: Literal[True],
    **options: Unpack[_Options],
) -> tuple[Logits, Hidden]: ...
@standard_promotion()
def forward(
    params: Params,
    tokens: Tokens | None = None,
    *,
    segment_ids: Tokens | None = None,
    positions: Tokens | None = None,
    inputs_embeds: Float[Array, "batch length hidden"] | None = None,
    return_hidden: bool = False,
    remat: bool = False,
    dtype: DTypeLike | None = None,
    backend: UncachedBackend = "auto",
) -> Logits | tuple[Logits, Hidden]:
    """The float32 logits `[batch, length, vocab]` after each token. Pad rows on the right.

    Args:
        segment_ids: For documents that are packed into one row. A new one begins wherever the id
            changes. It sees no other, and its positions start again at 0.
        positions: Each token's position for RoPE, if not 0, 1, 2 and so on. A token still sees
            those before it in its row, or in its document.
        inputs_embeds: The first layer's input, in place of `tokens`.
        return_hidden: Returns `(logits, hidden)`. `hidden` has every layer's input and then the
            last one's normalised output, each `[batch, length, hidden_size]`.
        remat: The backward pass runs each layer again, instead of keeping what it computed.
        dtype: The type to compute in, if not the weights'. Gradients have the weights' type.
        backend: Of attention: `"mosaic"`, `"cudnn"`, `"xla"`, or `"auto"` for the first that can.
    """
    settings = Settings.checked(params, remat, dtype, backend, packed=segment_ids is not None)
    if inputs_embeds is None:
        tokens = integers("tokens", tokens, batch=None, length=None)
        check_tokens(tokens, params.config.vocab_size)
    else:
        tokens = inputs.embeddings(tokens, inputs_embeds, params.config.hidden_size)
    positions = inputs.positions_of(tokens, positions)
    return _forward(
        without_text(params),
        (tokens, uncached.checked_segment_ids(segment_ids, tokens), positions),
        settings=settings,
        return_hidden=arguments.flag("return_hidden", return_hidden),
    )


@Program
def _forward(params: Params, rows: Any, *, settings: Settings, return_hidden: bool) -> Any:
    def run(params: Params, rows: Any) -> Logits | tuple[Logits, Hidden]:
        out = uncached.run(params, Rows.of(*rows), settings)
        return (out.logits(), out.hidden) if return_hidden else out.logits()

    return over_rows(run, params, rows)
