"""Learned drafters: make, train, save and load EAGLE-3, DFlash and DSpark. `draft=` takes one."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float32, Int, PRNGKeyArray

from jaxllm import arguments, dtypes, inputs
from jaxllm.checkpoint import drafter_files
from jaxllm.checkpoint.source import Source, open_folder
from jaxllm.config.model import Config
from jaxllm.core import uncached
from jaxllm.layers.linear import normal
from jaxllm.layers.uncached_attention import UncachedBackend
from jaxllm.models.params import Params, cast, check_params, without_text
from jaxllm.models.sharding import over_rows, tensor_parallel
from jaxllm.models.weight_layout import nest
from jaxllm.programs.program import Program
from jaxllm.speculative.learned import KINDS, DFlash, DSpark, Eagle3, LearnedDrafter
from pallas_kernels.promotion import standard_promotion

__all__ = ["DFlash", "DSpark", "Eagle3", "LearnedDrafter", "init", "load", "logits", "save"]


@standard_promotion()
def init(
    params: Params,
    key: PRNGKeyArray,
    *,
    kind: str = "dflash",
    num_drafts: int | None = None,
    num_layers: int | None = None,
    taps: Sequence[int] | None = None,
    intermediate_size: int | None = None,
    sliding_window: int | None = None,
    token_ids: Sequence[int] | None = None,
    **options: Any,
) -> LearnedDrafter:
    """A float32 drafter with random weights, which borrows the model's embedding and head.

    Args:
        kind: `"eagle3"` has one layer and 3 drafts. `"dflash"` and `"dspark"` have 5 layers and 7
            drafts.
        taps: It reads the residual stream after these numbers of the model's layers.
        token_ids: A smaller vocabulary, for which it gets a head of its own.
        options: The kind's own fields, such as `block_size` or `markov_rank`.
    """
    check_params(params)
    cls, target = KINDS[arguments.choice("kind", kind, KINDS)], params.config
    arguments.known(f"option of {kind}", options, cls.options())
    eagle, key = cls is Eagle3, inputs.random_key(key)
    count = arguments.integer(
        "num_drafts", (3 if eagle else 7) if num_drafts is None else num_drafts
    )
    fills_block = num_drafts is None and "block_size" in options
    if eagle:
        usual = dict.fromkeys(("norm_before_residual", "norm_output"), True)
        options = usual | {"norm_before_fc": not options.get("fc_norm")} | options
    else:
        block = count + (not options.get("sample_from_anchor", cls is DSpark))
        options = {"block_size": block, "mask_token_id": target.vocab_size - 1} | options
    if taps is None:  # spread over the layers, without the last, which serves only the next token
        last = max(target.num_hidden_layers - 2, 1)
        spread = np.linspace(min(2, last), last, 3 if eagle else 5)
        taps = np.unique(spread.round()).astype(int).tolist()
    if not (taps := inputs.token_ids("taps", taps, target.num_hidden_layers + 1)):
        raise ValueError("taps is empty; a learned drafter reads at least one layer")
    if intermediate_size is None:
        intermediate_size = target.intermediate_size
    config = Config(
        vocab_size=target.vocab_size,
        hidden_size=target.hidden_size,
        intermediate_size=intermediate_size,
        num_hidden_layers=(1 if eagle else 5) if num_layers is None else num_layers,
        num_attention_heads=target.num_attention_heads,
        num_key_value_heads=target.num_key_value_heads,
        head_dim=target.head_dim,
        max_position_embeddings=target.max_position_embeddings,
        rope_theta=target.rope_theta,
        sliding_window=sliding_window,
        qk_norm=not eagle,
        model_type="llama" if eagle else "qwen3",
    )
    drafter = cls({}, config, taps, 1 if fills_block else count, **options)
    if fills_block and isinstance(drafter, DFlash):
        drafter = drafter.replace(num_drafts=drafter.most_drafts)
    if token_ids is not None:
        drafter = drafter.with_vocabulary(sorted(inputs.token_ids("token_ids", token_ids, 2**31)))
    weights = {
        name: jnp.ones(shape, "float32")
        if name.endswith(".scale")
        else normal(jax.random.fold_in(key, index), shape, jnp.float32)
        for index, (name, shape) in enumerate(drafter.shapes().items())
        if name != "embedding" and (name != "head" or token_ids is not None)
    }
    return tensor_parallel(params).place(drafter.replace(weights=nest(weights)))


def load(
    params: Params,
    source: Source,
    *,
    num_drafts: int | None = None,
    taps: Sequence[int] | None = None,
    dtype: DTypeLike | None = None,
    revision: str | None = None,
    subfolder: str | None = None,
) -> LearnedDrafter:
    """Reads a folder or a Hub id, in the model's type by default, and checks that it fits."""
    check_params(params)
    dtype = params.dtype if dtype is None else dtypes.float_type(dtype)
    drafter = drafter_files.read(open_folder(source, revision, subfolder, None), dtype)
    if taps is not None:
        wanted = drafter.shapes()["fc"][1] // drafter.config.hidden_size
        drafter = drafter.replace(taps=inputs.token_ids("taps", taps, 2**31))
        if len(drafter.taps) != wanted:
            raise ValueError(f"the drafter reads {wanted} layers, but taps has {len(drafter.taps)}")
    drafter = drafter if num_drafts is None else drafter.replace(num_drafts=num_drafts)
    return tensor_parallel(params).place(drafter.fitted(params))


def save(
    drafter: LearnedDrafter, folder: Source, *, target: str | None = None, overwrite: bool = False
) -> None:
    """Writes a folder in speculators' format. It appears whole or not at all.

    Args:
        target: The model's Hub id or folder, which speculators and vLLM look for.
    """
    drafter_files.write(
        _checked(drafter), folder, None if target is None else str(target), overwrite
    )


@standard_promotion()
def logits(
    params: Params,
    drafter: LearnedDrafter,
    tokens: Int[Array | np.ndarray, "batch length"],
    anchors: Int[Array | np.ndarray, "batch count"],
    *,
    dtype: DTypeLike | None = None,
    backend: UncachedBackend = "auto",
) -> Float32[Array, "batch count drafts vocab"]:
    """For each anchor n, the drafter's logits for the tokens from n + 1 on. It is differentiable.

    The text's own tokens stand in for earlier drafts. A token outside a smaller vocabulary has
    -inf. The drafter computes in the model's type. `dtype` and `backend` are those of `forward`.
    """
    settings = uncached.Settings.checked(params, False, dtype, backend, packed=False)
    tokens = inputs.integers("tokens", tokens, batch=None, length=None)
    inputs.check_tokens(tokens, params.config.vocab_size)
    anchors = inputs.integers("anchors", anchors, batch=len(tokens), count=None)
    if inputs.concrete(anchors) and not 0 <= anchors.min() <= anchors.max() < tokens.shape[1]:
        raise ValueError(f"anchors must lie in 0..{tokens.shape[1] - 1}")
    drafter = _checked(drafter).fitted(params)
    return _logits(without_text(params), drafter, (tokens, anchors), settings=settings)


@Program
def _logits(
    params: Params, drafter: LearnedDrafter, rows: Any, *, settings: uncached.Settings
) -> Array:
    def run(params: Params, rows: Any, drafter: LearnedDrafter) -> Array:
        (tokens, anchors), params = rows, cast(params, settings.dtype)
        taps = uncached.run(params, uncached.Rows.of(tokens, None), settings).taps(drafter.taps)
        return drafter.astype(params.dtype).logits_on_text(params, tokens, taps, anchors)

    return over_rows(run, params, rows, drafter)


def _checked(drafter: Any) -> LearnedDrafter:
    if not isinstance(drafter, LearnedDrafter):
        raise arguments.WrongType(
            f"drafter must come from jaxllm.drafters.init or load, not {arguments.brief(drafter)}"
        )
    return drafter
