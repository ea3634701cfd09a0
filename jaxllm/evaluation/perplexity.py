"""The perplexity of a text under a sparse policy.

Prefill is dense under every policy. So each window of the text begins with a prompt, for the policy
to evict from, and only the tokens after it are scored.
"""

import dataclasses
import math
import re
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Int

from jaxllm.core.score import score
from jaxllm.models.params import Params
from jaxllm.prompt_files.text import open_text
from jaxllm.sparse.policy import Policy
from jaxllm.text.encode import LONGEST_TOKEN
from jaxllm.text.tokenizer import Tokenizer

TASK = "perplexity"
SHORTEST = 4  # tokens in a window
MARGIN = 64  # tokens before a cut in the text, which the cut may have changed

type Windows = Int[np.ndarray, "windows length"]


@dataclasses.dataclass(frozen=True)
class Window:
    """One window under one policy. `loss` is the mean negative logprob of its scored tokens."""

    policy: str
    length: int
    index: int
    scored_tokens: int
    loss: float


@dataclasses.dataclass(frozen=True)
class Perplexity:
    task: str
    length: int
    policy: str
    windows: int
    scored_tokens: int
    perplexity: float


def read_text(path: Path, encoding: str | None, tokens: int) -> str:
    """Enough of the file's start for that many tokens, since a corpus may not fit in memory."""
    with open_text(path, encoding) as file:
        text = file.at_least((tokens + MARGIN) * LONGEST_TOKEN)
    if bad := re.search("[\0\ud800-\udfff]", text):
        line = text.count("\n", 0, bad.start()) + 1
        raise ValueError(
            f"{path}, line {line} is not text in {encoding or 'UTF-8 or UTF-16'}; save the file as "
            "UTF-8, or name its encoding, as in --encoding cp1252"
        )
    return text.replace("\ufeff", "")  # joined files leave their byte order marks


def cut(tokenizer: Tokenizer, text: str, length: int, most: int, name: str) -> Windows:
    """The first whole windows, which do not overlap.

    Each begins as a prompt would, with the BOS token if the tokenizer adds one. Models attend
    heavily to that token, and some policies keep it for that reason.
    """
    marked, bare = (tokenizer.encode("a", add_special_tokens=add) for add in (True, False))
    start = marked[: marked.index(bare[0])]
    step = length - len(start)
    wanted = most * step + MARGIN
    characters = 4 * wanted
    while True:
        ids = tokenizer.encode(text[:characters], add_special_tokens=False)
        if len(ids) >= wanted or characters >= len(text):
            break
        characters *= 2
    if not (count := min(len(ids) // step, most)):
        raise ValueError(
            f"{name} has {len(start) + len(ids)} tokens, fewer than one window of {length}; "
            "give a longer text or a lower --length"
        )
    return np.array([start + ids[n * step : (n + 1) * step] for n in range(count)], np.int32)


def prompt_length(window_length: int) -> int:
    return window_length * 3 // 4


def measure(
    params: Params, windows: Windows, policy: str, sparse: Policy | None
) -> Iterator[Window]:
    """One window at a time, so that the memory and the shapes do not depend on their number."""
    length = windows.shape[1]
    prompt = prompt_length(length)
    lengths, prompt_lengths = np.array([length]), np.array([prompt])
    for index, tokens in enumerate(windows):
        logprobs = score(
            params, tokens[None], lengths, prompt_lengths=prompt_lengths, sparse=sparse
        )
        loss = -float(np.asarray(logprobs, np.float64).sum()) / (length - prompt)
        if not math.isfinite(loss):
            raise FloatingPointError(
                f"the logprobs of window {index + 1} under {policy} are not finite; if the weights "
                "are float16, try --dtype bfloat16"
            )
        yield Window(policy, length, index, length - prompt, loss)


def summarise(windows: Sequence[Window]) -> list[Perplexity]:
    """One for each length and policy."""
    groups: dict[tuple[int, str], list[Window]] = {}
    for window in sorted(windows, key=lambda window: window.length):
        groups.setdefault((window.length, window.policy), []).append(window)
    return [
        Perplexity(
            TASK,
            *key,
            windows=len(group),
            scored_tokens=sum(window.scored_tokens for window in group),
            perplexity=float(np.exp(statistics.fmean(window.loss for window in group))),
        )
        for key, group in groups.items()
    ]
