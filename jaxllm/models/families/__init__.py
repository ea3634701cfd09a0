"""The model families: each is one file, with its fields in config.json and its tensors' names."""

from jaxllm import arguments
from jaxllm.config.layer_spec import BLOCKS
from jaxllm.layers.blocks import Block
from jaxllm.models.families import (
    deepseek,
    gemma,
    gemma4,
    glm,
    gpt_oss,
    granite,
    lfm2,
    llama,
    olmo,
    phi,
    qwen,
    qwen_hybrid,
    qwen_moe,
    smollm,
)
from jaxllm.models.families.family import Family

BUILT_IN = (
    *(llama.LLAMA, llama.MISTRAL, qwen.QWEN2, qwen.QWEN3, gemma.GEMMA2, gemma.GEMMA3),
    *(smollm.SMOLLM3, phi.PHI3, olmo.OLMO2, olmo.OLMO3, granite.GRANITE),
    *(llama.MIXTRAL, qwen_moe.QWEN3_MOE, granite.GRANITE_MOE, gpt_oss.GPT_OSS),
    *(deepseek.DEEPSEEK_V2, deepseek.DEEPSEEK_V3, glm.GLM4_MOE, llama.MINISTRAL3),
    *(qwen_hybrid.QWEN3_5, qwen_hybrid.QWEN3_5_MOE, qwen_hybrid.QWEN3_NEXT, lfm2.LFM2),
    *(gemma4.GEMMA4, gemma4.GEMMA4_UNIFIED),
)
FAMILIES = {family.model_type: family for family in BUILT_IN}
OWN_BLOCKS = (lfm2.ShortConv, gemma4.NormedValues, gemma4.KeysAsValues, gemma4.QueriesOnly)
BLOCKS |= {block.__name__: block for block in (*OWN_BLOCKS, gemma4.DenseAndExperts)}


def register[T: (Family, type[Block])](new: T) -> T:
    """Lets `load` and `save` know a family, by its `model_type`, or a block, by its class's name.

    A second definition replaces the first, as when a notebook's cell runs again.
    """
    if isinstance(new, Family):
        if FAMILIES.get(new.model_type) in BUILT_IN:
            raise ValueError(f"jaxllm has the family {new.model_type!r} already")
        FAMILIES[new.model_type] = new
    elif isinstance(new, type) and issubclass(new, Block):
        if (module := BLOCKS.get(new.__name__, new).__module__) != new.__module__:
            raise ValueError(f"{module} has registered a block called {new.__name__} already")
        BLOCKS[new.__name__] = new
    else:
        raise arguments.WrongType(
            f"register takes a Family or a subclass of Block, not {arguments.brief(new)}"
        )
    return new
