"""Llama inference in JAX and Flax, on Pallas GPU kernels."""

from jaxllm.cache.kv_cache import KVCache
from jaxllm.checkpoint.load import load
from jaxllm.checkpoint.save import save
from jaxllm.decoding.drafts import rewind, verify
from jaxllm.decoding.forward import forward, score
from jaxllm.decoding.rollout import Rollout, rollout
from jaxllm.decoding.steps import decode_step, prefill
from jaxllm.engine.api import generate, stream
from jaxllm.engine.engine import Engine
from jaxllm.engine.results import Completion, Update
from jaxllm.engine.sampling import Sampling
from jaxllm.model.config import Config
from jaxllm.model.params import Params, init
from jaxllm.sparse.baselines import RandomEviction, StreamingLLM
from jaxllm.sparse.custom import SparsePolicy
from jaxllm.sparse.inputs import CachedPrompt
from jaxllm.sparse.rocketkv import RocketKV, SnapKV
from jaxllm.speculative.draft_model import DraftModel
from jaxllm.speculative.drafter import Drafter, NGram

__all__ = [
    "CachedPrompt",
    "Completion",
    "Config",
    "DraftModel",
    "Drafter",
    "Engine",
    "KVCache",
    "NGram",
    "Params",
    "RandomEviction",
    "RocketKV",
    "Rollout",
    "Sampling",
    "SnapKV",
    "SparsePolicy",
    "StreamingLLM",
    "Update",
    "decode_step",
    "forward",
    "generate",
    "init",
    "load",
    "prefill",
    "rewind",
    "rollout",
    "save",
    "score",
    "stream",
    "verify",
]
