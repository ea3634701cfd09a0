"""jaxllm as a model of lm-evaluation-harness. Importing this registers it as `jaxllm`.

It takes its arguments, cuts long requests and trims replies as lm-eval's `hf` model does, so that
the two agree.
"""

import bisect
import itertools
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from lm_eval import utils
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import has_bos_prefix, normalize_gen_kwargs, postprocess_generated_text

from jaxllm import arguments
from jaxllm.checkpoint import formats
from jaxllm.checkpoint.load import check_that_it_fits, load
from jaxllm.checkpoint.source import Source, open_folder
from jaxllm.core.score import score
from jaxllm.engine.engine import Engine
from jaxllm.engine.limits import power_of_two
from jaxllm.entrypoints.cli import policies
from jaxllm.models.generation_config import NOT_APPLIED, does_nothing
from jaxllm.models.params import Params
from jaxllm.outputs import Completion
from jaxllm.sampling.options import FIELDS, Sampling
from jaxllm.sparse.policy import check_policy
from jaxllm.submission import decoder
from jaxllm.text.tokenizer import MISSING

LOADING = ("dtype", "mesh", "quantize", "revision", "subfolder", "adapter")
IGNORED = ("batch_size", "max_batch_size", "device", "trust_remote_code")  # lm-eval passes them
SPARSE_TOKENS = 2**15  # in one call of `score`

type Pair = tuple[list[int], list[int]]  # a context, and the continuation to score


@register_model("jaxllm")
class JaxLLM(TemplateLM):
    """
    Args:
        pretrained: `Params`, or what `jaxllm.load` takes.
        max_length: The most tokens that the model reads; its context length by default.
        sparse: A policy, or its spelling on the command line, with `;` between its settings.
        prefix_token_id: The context of a text that has none; by default BOS, or else the end token.
        think_end_token: A string or a token's id. A reply is what follows the last one.
        enable_thinking: A variable of the chat template, as are `chat_template_args`.
        **options: Those of `jaxllm.load` and of `jaxllm.Engine`.
    """

    def __init__(
        self,
        pretrained: Params | Source,
        max_length: int | None = None,
        sparse: Any = None,
        add_bos_token: bool | None = None,
        seed: int | None = None,
        *,
        prefix_token_id: int | None = None,
        think_end_token: str | int | None = None,
        enable_thinking: bool | None = None,
        chat_template_args: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        for name in IGNORED:
            options.pop(name, None)
        if not isinstance(chat_template_args, Mapping | None):
            raise ValueError(
                f"chat_template_args must be a mapping, not {arguments.brief(chat_template_args)}; "
                "on the command line, write all of --model_args as JSON"
            )
        self._template_args = dict(chat_template_args or {})
        if enable_thinking is not None:
            self._template_args["enable_thinking"] = arguments.flag(
                "enable_thinking", enable_thinking
            )
        if enable_thinking and think_end_token is None:
            raise ValueError("enable_thinking=True needs a think_end_token, such as </think>")
        if isinstance(think_end_token, str) and think_end_token.isdigit():
            think_end_token = int(think_end_token)
        self._thinks, self._think_end = enable_thinking, think_end_token

        if not isinstance(pretrained, Params):
            pretrained = _load(pretrained, {n: options.pop(n) for n in LOADING if n in options})
        elif options.get("dtype") == "auto":
            del options["dtype"]
        if pretrained.tokenizer is None:
            raise ValueError(f"lm-eval needs a tokenizer, and this model {MISSING}")
        self.params, self._tokenizer, self._seed = pretrained, pretrained.tokenizer, seed
        self.max_length = arguments.integer(
            "max_length", max_length or pretrained.config.context_length
        )
        self._add_bos = add_bos_token is None or arguments.flag("add_bos_token", add_bos_token)
        self._prefix = self._tokenizer.bos_token_id
        if prefix_token_id is not None:
            last = pretrained.config.vocab_size - 1
            self._prefix = arguments.integer("prefix_token_id", prefix_token_id, 0, last)
        sparse = (
            policies.parse_policy(sparse.replace(";", ",")) if isinstance(sparse, str) else sparse
        )
        self._policy = check_policy(sparse, pretrained)
        # A scored request ends with one generated token, which is not used.
        self.engine = Engine(pretrained, max_seq_len=self.max_length + 2, sparse=sparse, **options)

    @property
    def eot_token_id(self) -> int:
        ends = self._tokenizer.eos_token_id, *self.params.generation_config.eos_token_ids
        if (end := next((token for token in ends if token is not None), None)) is None:
            raise ValueError("lm-eval needs an end token, and this model has none")
        return end

    @property
    def prefix_token_id(self) -> int:
        return self.eot_token_id if self._prefix is None else self._prefix

    @property
    def tokenizer_name(self) -> str:
        return repr(self._tokenizer)

    def apply_chat_template(
        self, chat_history: list[Any], add_generation_prompt: bool = True
    ) -> str:
        variables = {"continue_final_message": not add_generation_prompt, **self._template_args}
        try:
            return self._tokenizer.render_chat(chat_history, **variables)
        except ValueError:  # some templates, such as Gemma 2's, refuse a system turn
            others = [message for message in chat_history if message["role"] != "system"]
            text = self._tokenizer.render_chat(others, **variables)
        warnings.warn("The chat template refuses a system turn, so it is left out.", stacklevel=1)
        return text

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **_: Any
    ) -> list[int]:
        if add_special_tokens is None:
            prefix = self._tokenizer.decode([self.prefix_token_id], skip_special_tokens=False)
            add_special_tokens = self._add_bos and not has_bos_prefix(string, prefix)
        return self._tokenizer.encode(string, add_special_tokens=add_special_tokens)

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[tuple[float, bool]]:
        if self._thinks:
            raise ValueError(
                "enable_thinking=True is for tasks that generate, and a loglikelihood task would "
                "score its answers where the reasoning belongs"
            )
        found = self._scored([(context, following) for _, context, following in requests])
        for (key, *_), result in zip(requests, found, strict=True):
            self.cache_hook.add_partial("loglikelihood", key, result)
        return found

    def loglikelihood_rolling(
        self, requests: list[Instance], disable_tqdm: bool = False
    ) -> list[float]:
        def windows(text: str) -> list[Pair]:
            cut = utils.get_rolling_token_windows(
                self.tok_encode(text), self.prefix_token_id, self.max_length, 1
            )
            return list(map(utils.make_disjoint_window, cut))

        each = [windows(*request.args) for request in requests]
        scores = iter(self._scored(list(itertools.chain(*each))))
        return [sum(next(scores)[0] for _ in own) for own in each]

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        prompts, settings, stops, repeats = [], [], [], Counter[str]()
        for context, given in (request.args for request in requests):
            options = dict(normalize_gen_kwargs(given, 256))
            count, samples = options.pop("max_gen_toks"), options.pop("do_sample")
            stops.append(list(filter(None, options.pop("until"))))
            if count >= self.max_length:
                raise ValueError(
                    f"max_gen_toks ({count}) must be less than max_length ({self.max_length})"
                )
            options = {
                n: x for n, x in options.items() if not (n in NOT_APPLIED and does_nothing(n, x))
            }
            arguments.known("generation option", options, FIELDS)
            seed = None if self._seed is None else self._seed + repeats[context]
            repeats[context] += 1  # a task may ask for several samples, as equal requests
            options = {"temperature": float(samples), "seed": seed} | options
            # The engine's text may begin with a space that `_reply` lacks, which must stop nothing.
            early = [stop for stop in stops[-1] if not stop.startswith(" ")]
            options |= {"max_new_tokens": count, "stop": early}
            tokens = self.tok_encode(context, self._add_bos) or [self.prefix_token_id]
            prompts.append(tokens[count - self.max_length :])
            settings.append(Sampling(**options))
        done = self.engine.generate(prompts, sampling=settings)
        return list(map(self._reply, done, settings, stops))

    def _reply(self, done: Completion, sampling: Sampling, stop: list[str]) -> str:
        """Decoded without the prompt, so SentencePiece drops the space before the first word."""
        decode = decoder(self._tokenizer, sampling)

        def has_stopped(count: int) -> bool:
            text = decode(done.token_ids[:count])
            return any(string in text for string in stop)

        count = bisect.bisect_left(range(len(done.token_ids)), True, key=has_stopped)
        tokens, end = done.token_ids[:count], self._think_end
        if not isinstance(end, int):
            return postprocess_generated_text(decode(tokens), stop, end)
        start = max((i + 1 for i, token in enumerate(tokens) if token == end), default=0)
        return postprocess_generated_text(decode(tokens[start:]).lstrip(), stop, None)

    def _scored(self, pairs: Sequence[Pair]) -> list[tuple[float, bool]]:
        """Each continuation's logprob, and whether greedy decoding would give it."""
        if (longest := max((len(new) for _, new in pairs), default=0)) > self.max_length:
            raise ValueError(
                f"a continuation has {longest} tokens, and max_length is {self.max_length}"
            )
        cut = [(old[len(new) - self.max_length - 1 :], new) for old, new in pairs]
        # In this order, requests with one context meet in the prefix cache.
        order = sorted(range(len(cut)), key=lambda index: cut[index][0])
        run = self._under_the_policy if self._policy else self._in_the_engine
        found = dict(zip(order, run([cut[index] for index in order]), strict=True))
        return [found[index] for index in range(len(cut))]

    def _in_the_engine(self, pairs: list[Pair]) -> Iterator[tuple[float, bool]]:
        options = {"max_new_tokens": 1, "prompt_logprobs": True, "top_logprobs": 1}
        each = [Sampling(prompt_logprobs_from=len(old)) for old, _ in pairs]
        done = self.engine.generate([old + new for old, new in pairs], sampling=each, **options)
        for (_, new), result in zip(pairs, done, strict=True):
            likeliest = [next(iter(top)) for top in result.prompt_top_logprobs or ()]
            yield sum(result.prompt_logprobs or ()), likeliest == new

    def _under_the_policy(self, pairs: list[Pair]) -> Iterator[tuple[float, bool]]:
        """The context is the prompt, and the continuation is decoded as generation would."""
        self.engine.sleep()
        width = power_of_two(max((len(old + new) for old, new in pairs), default=1), 64)
        rows = min(max(SPARSE_TOKENS // width, 1), power_of_two(len(pairs)))
        for some in itertools.batched(pairs, rows):
            tokens, starts, stops = np.zeros((rows, width), int), *np.zeros((2, rows), int)
            for row, (old, new) in enumerate(some):
                starts[row], stops[row] = len(old), len(old + new)
                tokens[row, : stops[row]] = old + new
            options = {"prompt_lengths": starts, "sparse": self._policy, "return_greedy": True}
            logprobs, greedy = map(np.asarray, score(self.params, tokens, stops, **options))  # type: ignore[arg-type]
            for row, (_, new) in enumerate(some):
                yield float(logprobs[row].sum()), int(greedy[row].sum()) == len(new)


def _load(source: Source, options: dict[str, Any]) -> Params:
    """lm-eval's dtype `auto` is the type that the checkpoint is stored in."""
    if options.get("dtype") == "auto":
        folder = open_folder(source, options.get("revision"), options.get("subfolder"), None)
        check = check_that_it_fits("bfloat16", options.get("mesh"), options.get("quantize"))
        options["dtype"] = formats.read(folder, check).dtype
    return load(source, **options)
