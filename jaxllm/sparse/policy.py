"""What the cache and the engine need of a sparse policy."""

import abc
import copy
import dataclasses
import numbers
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any, ClassVar, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32

import pallas_kernels
from jaxllm import arguments, dtypes
from jaxllm.config.model import Config
from jaxllm.models.params import Params
from jaxllm.sparse.inputs import HEADS, CachedPrompt, Candidates
from jaxllm.sparse.reconstruction import Reconstruction
from pallas_kernels.promotion import standard_promotion

type Budget = int | float | Sequence[int]  # for all layers, a share of the prompt, or for each
type PolicyArrays = dict[str, Any] | None  # by the field that holds them

NO_SINKS = "adaptive_heads cannot go with a model that has attention sinks"
FINEST_SHARE = 2**15  # a share is a fraction with at most this denominator, so int32 is exact


class Traced(NamedTuple):
    """Stands, in the static policy, for a field that holds arrays."""

    tree: Any
    leaves: tuple[Any, ...]  # with None for each array

    def filled(self, arrays: Sequence[Array]) -> Any:
        left = iter(arrays)
        return self.tree.unflatten([next(left) if x is None else x for x in self.leaves])


class Policy(abc.ABC):
    """Two stages, of which a policy may use either. All but its arrays is static under `jit`.

    Attributes:
        prompt_budget: How many tokens of a prompt survive eviction; None evicts nothing.
        evict_every: A layer that holds this many tokens beyond its budget is cut to it again.
        window_size: The last tokens, which always survive and lend their queries.
        adaptive_heads: A layer's KV heads share its budgets, and the best scores take them.
        head_floor: The share of the budget that each of those heads is sure of.
        score_hidden: Gives each token its first score in each KV head, from its hidden state.
        accumulate: How the attention that a token gets from every query joins that score.
        reconstruction: The scores come from this, before the cut.
        topk: How many summaries' slots a decode step reads, or in each layer; None reads all.
        page_size: Slots in a summary.
        kt_cache_dtype: The summaries' type; None for the model's.
    """

    prompt_budget: Budget | None
    evict_every: int | None
    window_size: int
    adaptive_heads: bool
    head_floor: ClassVar[float] = 0.2
    score_hidden: Callable[[Array, Array], Array] | None = None
    accumulate: Literal["sum", "max"] | None = None
    reconstruction: Reconstruction | None = None
    topk: int | Sequence[int] | None
    page_size: int
    kt_cache_dtype: DTypeLike | None
    _least_window: ClassVar[int] = 1

    @abc.abstractmethod
    def rank_tokens(self, prompt: CachedPrompt) -> Float[Array, " n"]:
        """The tokens with the greatest scores survive."""

    def rank_summaries(
        self, q: Float[Array, "batch q_heads d"], candidates: Candidates
    ) -> Float[Array, "batch kv_heads summaries"]:
        """The summaries with the greatest scores are read."""
        return pallas_kernels.score_summaries(q, *candidates[:3], backend=candidates.backend)

    def budgets(self, num_layers: int) -> tuple[int | Fraction, ...]:
        """Each full layer's. There are none if the policy does not evict."""
        if isinstance(self.prompt_budget, float):
            return (share(self.prompt_budget),) * num_layers
        return _for_each_layer("prompt_budget", self.prompt_budget, num_layers)

    def topks(self, num_layers: int) -> tuple[int, ...]:
        return _for_each_layer("topk", self.topk, num_layers)

    @property
    def keeps_scores(self) -> bool:
        """Whether the cache holds a score beside each token."""
        return bool(self.score_hidden or self.accumulate)

    def split(self) -> tuple[Self, PolicyArrays]:
        """The static policy, and what `with_arrays` must put back into it."""
        static, arrays = {}, {}
        for name, value in vars(self).items():
            leaves, tree = jax.tree.flatten(value)
            if any(map(_is_array, leaves)):
                static[name] = Traced(tree, tuple(None if _is_array(x) else x for x in leaves))
                arrays[name] = list(filter(_is_array, leaves))
        return unchecked(self, **static), arrays or None

    def with_arrays(self, arrays: PolicyArrays) -> Self:
        own = (arrays or {}).items()
        return unchecked(self, **{name: getattr(self, name).filled(each) for name, each in own})

    def check_trees(self) -> None:
        if self.evict_every:
            raise ValueError(
                "a policy with evict_every verifies chains only, since it keeps the latest tokens' "
                "queries in order; draft a chain (in verify, with parents=None)"
            )
        if self.adaptive_heads:
            raise ValueError(
                "a policy with adaptive_heads verifies chains only, since each head has its own "
                "slots; draft a chain (in verify, with parents=None)"
            )
        if self.topk:
            raise ValueError(
                "a policy with topk verifies chains only, since a summary would mix a tree's "
                "branches; draft a chain (in verify, with parents=None), or set topk=None"
            )

    def __post_init__(self) -> None:
        self._integers("window_size", least=self._least_window)
        self._integers("page_size")
        arguments.flag("adaptive_heads", self.adaptive_heads)
        arguments.choice("accumulate", self.accumulate, (None, "sum", "max"))
        if self.evict_every is not None:
            self._integers("evict_every")
        self._check_budgets()
        self._check_eviction()
        if self._least_budget is not None and self._least_budget <= self.window_size:
            raise ValueError(
                f"prompt_budget ({self._least_budget}) includes the window, so it must be more "
                f"than window_size ({self.window_size})"
            )
        if self.kt_cache_dtype is not None:
            dtype = dtypes.cache_type("kt_cache_dtype", self.kt_cache_dtype)
            object.__setattr__(self, "kt_cache_dtype", dtype.name)

    def _check_budgets(self) -> None:
        for name in ("prompt_budget", "topk"):
            if (value := getattr(self, name)) is None:
                continue
            if isinstance(value, list | tuple):
                if not value:
                    raise ValueError(f"{name} is an empty list; give a number for each layer")
                value = tuple(
                    arguments.integer(f"each layer's {name}, in tokens,", x) for x in value
                )
            elif name == "prompt_budget" and is_float(value):
                if not 1 / FINEST_SHARE <= value < 1:
                    raise ValueError(
                        f"prompt_budget must be an integer, or a share of the prompt between 0 "
                        f"and 1, not {value}"
                    )
                value = float(value)
            else:
                value = arguments.integer(name, value)
            object.__setattr__(self, name, value)

    def _check_eviction(self) -> None:
        names = "evict_every", "adaptive_heads", "score_hidden", "accumulate", "reconstruction"
        for name in names:
            if self.prompt_budget is None and getattr(self, name):
                raise ValueError(f"{name} needs a prompt_budget, to which each eviction cuts")
        if self.evict_every and isinstance(self.prompt_budget, float):
            raise ValueError(
                "evict_every needs a prompt_budget in tokens, since a share would keep shrinking"
            )
        if not isinstance(self.reconstruction, Reconstruction | None):
            found = arguments.brief(self.reconstruction)
            raise arguments.WrongType(f"reconstruction must be a Reconstruction, not {found}")
        if self.reconstruction and (self.evict_every or self.keeps_scores):
            raise ValueError(
                "a reconstruction scores a whole prompt once, so it goes with none of evict_every, "
                "score_hidden and accumulate"
            )

    @property
    def _least_budget(self) -> int | None:
        """In tokens, if that is known."""
        budget = self.prompt_budget
        if isinstance(budget, Sequence):
            return min(budget)
        return budget if isinstance(budget, int) else None

    def _integers(self, *names: str, least: int = 1) -> None:
        for name in names:
            object.__setattr__(self, name, arguments.integer(name, getattr(self, name), least))


@dataclasses.dataclass(frozen=True, kw_only=True)
class EvictionOnly(Policy):
    prompt_budget: Budget = 2048
    evict_every: int | None = None
    adaptive_heads: bool = False
    window_size = 1
    topk = None
    page_size = 1
    kt_cache_dtype = None


def unchecked[P: Policy](policy: P, **changes: Any) -> P:
    changed = copy.copy(policy)
    vars(changed).update(changes)
    return changed


def share(value: float) -> Fraction:
    """As it was written: 0.29 of 100 tokens is 29."""
    return Fraction(value).limit_denominator(FINEST_SHARE)


def check_policy(policy: Any, params: Params | None = None) -> Policy | None:
    """Returns the policy, ready for this model, or None if it changes nothing."""
    if policy is None:
        return None
    if not isinstance(policy, Policy):
        raise arguments.WrongType(
            "sparse must be a policy such as jaxllm.RocketKV() or jaxllm.SparsePolicy(function), "
            f"not {arguments.brief(policy)}"
        )
    if params is not None:
        _check_model(policy, params.config)
    if params is not None and policy.reconstruction:
        encoded = policy.reconstruction.encoded(params.tokenizer, params.config.vocab_size)
        policy = unchecked(policy, reconstruction=encoded)
    return policy if policy.prompt_budget or policy.topk else None


def _check_model(policy: Policy, config: Config) -> None:
    if config.latent:
        raise ValueError(
            f"{type(policy).__name__} scores each KV head's keys, and latent attention caches "
            "none; such a model takes no sparse policy"
        )
    if not config.full_layers:
        raise ValueError(
            f"a model with a sliding window ({config.sliding_window}) in every layer takes no "
            "sparse policy: it already forgets its old tokens"
        )
    if policy.reconstruction and len(config.full_layers) < config.num_hidden_layers:
        raise ValueError(
            "a reconstruction reads the whole context in every layer, and this model has layers "
            "with a sliding window, a recurrent state or shared keys"
        )
    if policy.adaptive_heads and config.attention_sinks:
        raise ValueError(NO_SINKS)


def _for_each_layer(name: str, value: Any, num_layers: int) -> tuple[int, ...]:
    if not isinstance(value, tuple):
        return (value,) * num_layers if value else ()
    if len(value) != num_layers:
        raise ValueError(
            f"{name} lists {len(value)} budgets, but the model has {num_layers} layers that cache "
            "the whole text; give one for each, or a single number"
        )
    return value


def is_float(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, numbers.Integral)


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | jax.ShapeDtypeStruct)


def checked_scores(name: str, scores: Any, count: int) -> Float32[Array, " n"]:
    if (shape := getattr(scores, "shape", None)) != (count,):
        found = arguments.brief(scores) if shape is None else f"an array of shape {shape}"
        raise ValueError(f"{name} must return one score for each of its {count} rows, not {found}")
    return jnp.asarray(scores, jnp.float32)


@standard_promotion()
def check_score_functions(policy: Policy, config: Config, dtype: DTypeLike, all_heads: int) -> None:
    """Traces the scores, so that a faulty function fails now and not at the first long prompt."""
    heads, d, _ = config.of_layer(config.layer_specs[config.full_layers[0]]).cached_shape
    group = config.num_attention_heads // heads
    tokens = [x for x in policy.budgets(len(config.full_layers)) if isinstance(x, int)]

    def rank(head: Array) -> Array:
        count = 2 * max(tokens, default=max(policy.window_size, 64))
        shapes = (count, d), (count, d), (policy.window_size, group, d)
        keys, values, queries = (jnp.zeros(shape, dtype) for shape in shapes)
        held = jnp.zeros(count, "float32") if policy.keeps_scores or policy.reconstruction else None
        prompt = CachedPrompt(keys, values, queries, head, head, head, _scores=held)
        return checked_scores("rank_tokens", policy.rank_tokens(prompt), count)

    def run() -> None:
        if policy.score_hidden:
            found = policy.score_hidden(jnp.zeros((3, config.hidden_size), dtype), jnp.int32(0))
            if (shape := getattr(found, "shape", None)) != (3, all_heads):
                raise ValueError(
                    f"score_hidden must return [tokens, kv_heads] scores, here {(3, all_heads)}, "
                    f"not {shape or arguments.brief(found)}"
                )
        if policy.prompt_budget:
            jax.vmap(rank, axis_name=HEADS)(jnp.arange(heads))
        if policy.topk:
            table, counts = jnp.zeros((1, 1), jnp.int32), jnp.zeros(1, jnp.int32)
            candidates = Candidates(jnp.zeros((1, heads, 256, 2 * d), dtype), table, counts, "xla")
            policy.rank_summaries(jnp.zeros((1, heads * group, d), dtype), candidates)

    jax.eval_shape(run)
