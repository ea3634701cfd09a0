"""The manual's Python examples run, and its links lead somewhere.

A page's blocks run in order, in one namespace, and every model on the Hub is the tiny one. The
fixture `for_PAGE` has what that page alone takes for granted. The names in `usual` come only after
the first block, which a reader must be able to run as it stands.
"""

import dataclasses
import json
import re
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import openai
import pytest

import jaxllm
from jaxllm.config import layer_spec
from jaxllm.models import families
from jaxllm.sparse import baselines
from tests import models
from tests.server.conftest import serving_here

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / folder / "README.md" for folder in ("", "weights", "benchmarks")]
PAGES += sorted(ROOT.glob("docs/*.md"))
FENCE = re.compile(r"^```(\w+)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
OTHER_LANGUAGES = {"sh", "text", "json", "csv", "mermaid"}
# Each of these pages compiles several engines of its own.
EXHAUSTIVE = {
    "invariance.md",
    "lm-eval.md",
    "research.md",
    "server.md",
    "sparse.md",
    "speculation.md",
}


def text_of(page):
    return page.read_text(encoding="utf-8")


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def examples(page):
    """Each begins with enough empty lines for a traceback to show the page's own line."""
    text = text_of(page)
    found = (block for block in FENCE.finditer(text) if block[1] == "python")
    return ["\n" * text.count("\n", 0, block.start(2)) + block[2] for block in found]


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


@pytest.fixture
def usual(folder, monkeypatch, tmp_path):
    def load(source, real=jaxllm.load, **options):
        return real(source if Path(source).exists() else folder, **options)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(jaxllm, "load", load)
    return {
        "dataclasses": dataclasses,
        "jax": jax,
        "jnp": jnp,
        "nn": nn,
        "prompts": ["One", "Two"],
        "key": jax.random.key(0),
    }


@pytest.fixture
def for_adapters(params):
    return {"vector": normal(params.config.hidden_size)}


@pytest.fixture
def for_core():
    return {"positions": np.array([[0, 5, 6], [9, 9, 0]]), "parents": np.array([1, 1, 0])}


@pytest.fixture
def for_development():
    return vars(baselines)


@pytest.fixture
def for_kernels():
    return {
        "router_logits": normal(8, 16),
        "gate_up": normal(16, 2, 64, 128).astype(jnp.bfloat16),
        "down": normal(16, 128, 64).astype(jnp.bfloat16),
        "q": normal(2, 4, 64),
        **dict.fromkeys(["k_pages", "v_pages"], normal(8, 2, 64, 64)),
        "summary_pages": normal(8, 2, 16, 128),
        "page_table": np.arange(8).reshape(2, 4),
        "kv_lens": np.array([200, 10]),
        "accepted_offsets": np.array([0, 1, 4]),
        "accepted_indices": np.array([0, 1, 2, 4]),
        "num_drafts": 5,
    }


@pytest.fixture
def for_lm_eval(monkeypatch, tmp_path):
    """One question in a file stands for any task on the Hub."""
    lm_eval = pytest.importorskip("lm_eval", reason="needs the extra lm-eval")
    (rows := tmp_path / "rows.json").write_text(json.dumps([{"q": "2 + 2 =", "a": "4"}]))
    task = {
        "task": "sums",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": str(rows), "cache_dir": str(tmp_path)},
        "test_split": "train",
        "output_type": "generate_until",
        "doc_to_text": "q",
        "doc_to_target": "a",
        "generation_kwargs": {"until": ["\n"], "max_gen_toks": 4},
    }
    evaluate = lm_eval.simple_evaluate
    manager = pytest.importorskip("lm_eval.tasks").TaskManager(include_defaults=False)
    monkeypatch.setattr(
        lm_eval,
        "simple_evaluate",
        lambda model, tasks: evaluate(model, tasks=[task], task_manager=manager),
    )
    return {}


@pytest.fixture
def for_models(monkeypatch):
    monkeypatch.setattr(layer_spec, "BLOCKS", blocks := {})
    monkeypatch.setattr(families, "BLOCKS", blocks)
    return {}


@pytest.fixture
def for_research():
    return {
        "answers": np.array(models.prompts(*[3] * 8)),
        "answer_lengths": np.array([3, 0] * 4),
        "other_key": jax.random.key(1),
    }


@pytest.fixture
def for_server(folder, monkeypatch, tmp_path):
    """The page's client talks to a server on a free port, whatever address it names."""
    with serving_here(folder, tmp_path / "log", "--served-model-name", "smol") as server:
        monkeypatch.setattr(openai, "OpenAI", lambda base_url, api_key: server.client)
        yield {}


@pytest.fixture
def for_sparse():
    tokens, lengths = np.array(models.prompts(9)), np.array([9])
    return {"tokens": tokens, "lengths": lengths, "turns": [(tokens, lengths)] * 2}


@pytest.fixture
def for_speculation(folder):
    return {
        "follows": jnp.arange(models.VOCAB)[::-1],
        "cache": jaxllm.KVCache.create(jaxllm.load(folder), 2, 128),
        "tokens": np.array(models.prompts(3, 3)),
        "parents": np.array([-1, 0, 0]),
        "K": 3,
        "accepted": np.array([[0, 2], [0, 1]]),
        "num_accepted": np.array([2, 1]),
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [
        models.exhaustive(page) if page.name in EXHAUSTIVE else page
        for page in PAGES
        if examples(page)
    ],
    ids=name_of,
)
def test_the_examples_run(page, usual, request):
    own = f"for_{page.stem.replace('-', '_')}"
    names = {"__name__": __name__}
    if own in globals():
        names |= request.getfixturevalue(own)
    for code in examples(page):
        exec(compile(code, page, "exec"), names)
        names |= usual | names


def test_no_example_is_overlooked():
    """As one would be whose fence is indented, or says `py` or nothing."""
    for page in PAGES:
        text = text_of(page)
        assert "```" not in FENCE.sub("", text), name_of(page)
        assert {block[1] for block in FENCE.finditer(text)} <= {"python", *OTHER_LANGUAGES}


def test_links_lead_to_files_and_headings():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", FENCE.sub("", text_of(page)), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    broken = []
    for page in PAGES:
        for link in re.findall(r"\]\((?!https:)(.*?)\)", FENCE.sub("", text_of(page))):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{name_of(page)}: {link}")
    assert not broken
