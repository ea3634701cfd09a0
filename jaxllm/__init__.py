"""LLM inference in JAX and Flax, on Pallas GPU kernels."""

from jaxllm import drafters, lora
from jaxllm.checkpoint.load import load
from jaxllm.checkpoint.save import save
from jaxllm.config.blocks import DeltaNetConfig, LatentConfig, MoEConfig
from jaxllm.config.layer_spec import LayerSpec
from jaxllm.config.model import Config
from jaxllm.core.decode import decode_step, rewind, verify
from jaxllm.core.eviction import evict
from jaxllm.core.forward import forward
from jaxllm.core.prefill import prefill
from jaxllm.core.rollout import rollout
from jaxllm.core.rollout_result import Rollout
from jaxllm.core.score import kl_divergence, score
from jaxllm.engine.api import generate, stream
from jaxllm.engine.engine import Engine
from jaxllm.kv_cache.cache import KVCache
from jaxllm.layers.blocks import Block
from jaxllm.layers.recurrence import Recurrence
from jaxllm.models.families import register
from jaxllm.models.families.family import Family
from jaxllm.models.params import Params, init
from jaxllm.outputs import Completion, Update
from jaxllm.sampling.options import Sampling
from jaxllm.sparse.baselines import TOVA, KeyNorm, RandomEviction, StreamingLLM
from jaxllm.sparse.custom import SparsePolicy
from jaxllm.sparse.inputs import CachedPrompt
from jaxllm.sparse.observed import H2O, KVzip
from jaxllm.sparse.reconstruction import Reconstruction
from jaxllm.sparse.rocketkv import RocketKV
from jaxllm.sparse.snapkv import RKV, PyramidKV, SnapKV
from jaxllm.speculative.draft_model import DraftModel
from jaxllm.speculative.drafter import Drafter, NGram

__all__ = [
    "H2O",
    "RKV",
    "TOVA",
    "Block",
    "CachedPrompt",
    "Completion",
    "Config",
    "DeltaNetConfig",
    "DraftModel",
    "Drafter",
    "Engine",
    "Family",
    "KVCache",
    "KVzip",
    "KeyNorm",
    "LatentConfig",
    "LayerSpec",
    "MoEConfig",
    "NGram",
    "Params",
    "PyramidKV",
    "RandomEviction",
    "Reconstruction",
    "Recurrence",
    "RocketKV",
    "Rollout",
    "Sampling",
    "SnapKV",
    "SparsePolicy",
    "StreamingLLM",
    "Update",
    "decode_step",
    "drafters",
    "evict",
    "forward",
    "generate",
    "init",
    "kl_divergence",
    "load",
    "lora",
    "prefill",
    "register",
    "rewind",
    "rollout",
    "save",
    "score",
    "stream",
    "verify",
]
