"""The digest on each line of a job's output, by which `--resume` knows it for the same job."""

import dataclasses
import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from jaxllm.checkpoint import formats, peft
from jaxllm.checkpoint.folder import ADAPTER, Folder
from jaxllm.prompt_files.rows import Row

# Outputs of version 0.1 know the model by its name alone, and only these options of a row.
FIRST_OPTIONS = (
    *("max_new_tokens", "temperature", "top_k", "top_p", "min_p", "repetition_penalty"),
    *("seed", "n", "stop", "stop_token_ids", "ignore_eos", "logprobs"),
)


@dataclasses.dataclass(frozen=True)
class Digests:
    """
    Attributes:
        settings: The flags that change a result.
    """

    model_name: str
    model_fingerprint: str
    settings: list[Any]

    def of(self, row: Row) -> str:
        prompt = None if row.error else row.prompt
        return self._digest(prompt, row.options, self.model_fingerprint)

    def fits(self, result: dict[str, Any], row: Row) -> bool:
        """Whether a line of an output is this row's result, under these settings."""
        if (digest := result.get("digest")) == self.of(row):
            return result["id"] == row.id
        # Version 0.1 ran some rows that are refused today, and could not read some that run.
        options = {name: value for name, value in row.options.items() if name in FIRST_OPTIONS}
        by_name = [self._digest(prompt, options, self.model_name) for prompt in (row.prompt, None)]
        return result["id"] in (row.id, row.index, None) and digest in by_name

    def _digest(self, prompt: Any, options: dict[str, Any], model: str) -> str:
        """A `prompt` of None stands for any row that could not be read."""
        row = [None, {}, True] if prompt is None else [prompt, options, False]
        text = json.dumps([*row, [model, *self.settings]], sort_keys=True)
        return hashlib.blake2b(text.encode(), digest_size=6).hexdigest()


def fingerprint(folder: Folder, check: formats.Check) -> str:
    """Of every byte of a checkpoint, so that it may move but not change.

    `check` is that of `formats.read`, which refuses a model before its weights are downloaded.
    """

    formats.read(folder, check)  # which lists the files that count in `folder.opened`
    return _of_opened_files(folder)


def adapter_fingerprint(folder: Folder) -> str:
    for name in (ADAPTER, f"{peft.STEM}.safetensors"):
        folder.path(name)
    return _of_opened_files(folder)


def _of_opened_files(folder: Folder) -> str:
    def digest(path: Path) -> bytes:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").digest()

    paths = [path for _, path in sorted(folder.opened.items())]
    with ThreadPoolExecutor() as threads:
        return hashlib.sha256(b"".join(threads.map(digest, paths))).hexdigest()
