"""Writes the tiny checkpoints and the expected values in this folder, with transformers.

It needs torch, which the tests do not: pip install torch transformers; python make.py [MODEL...]
"""

import copy
import json
import sys
from pathlib import Path

import numpy as np
import safetensors.torch
import tokenizers
import torch
import transformers
from huggingface_hub import hf_hub_download

HERE = Path(__file__).parent
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
LENGTH = 48
PROMPT_LENS = (9, 29)  # on either side of the window and of the original context
ORIGINAL = {"original_max_position_embeddings": 16}
BASE = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 64,
}


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 100.0, **settings}}


MODELS = {
    "llama2": ("llama", {"num_key_value_heads": 2}),
    "llama3": (
        "llama",
        rope("llama3", factor=8.0, low_freq_factor=0.5, high_freq_factor=2.0, **ORIGINAL),
    ),
    "tied": (
        "llama",
        {"tie_word_embeddings": True, "hidden_size": 48, "num_attention_heads": 6}
        | {"num_key_value_heads": 2},
    ),
    "head_dim": ("llama", {"hidden_size": 80, "num_attention_heads": 4, "head_dim": 32}),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "mistral": ("mistral", {"sliding_window": 12}),
    "qwen2": ("qwen2", {"num_attention_heads": 4, "num_key_value_heads": 2}),
    "qwen2_window": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 12, "max_window_layers": 0},
    ),
    "qwen3": ("qwen3", {"head_dim": 24, "tie_word_embeddings": True}),
    "linear": ("llama", rope("linear", factor=4.0)),
    "dynamic": ("llama", rope("dynamic", factor=4.0) | {"max_position_embeddings": 16}),
    "yarn": ("qwen2", rope("yarn", factor=4.0, **ORIGINAL)),
    "yarn_mscale": (
        "llama",
        rope(
            "yarn",
            **{"factor": 4.0, "mscale": 1.2, "mscale_all_dim": 0.7, "truncate": False},
            **{"beta_fast": 2.0, "beta_slow": 0.25, **ORIGINAL},
        ),
    ),
    "yarn_factor": ("llama", rope("yarn", factor=4.0, attention_factor=0.8, **ORIGINAL)),
    "longrope": (
        "llama",
        rope(
            "longrope",
            short_factor=[1 + i / 8 for i in range(8)],
            long_factor=[1.5 + i for i in range(8)],
            **ORIGINAL,
        ),
    ),
}
WINDOWS = {"sliding_window": 12, "num_hidden_layers": 3}
GROUPED = {"num_attention_heads": 4, "num_key_value_heads": 2, "rms_norm_eps": 0.01}
MIXED = ["sliding_attention", "full_attention", "sliding_attention"]
GEMMA = WINDOWS | GROUPED | {"head_dim": 12, "query_pre_attn_scalar": 3}
PHI_FACTORS = {"short_factor": [1.0, 1.5, 2.0], "long_factor": [2.0, 3.0, 7.0]}


def by_layer_type(full, sliding_theta):
    sliding = {"rope_type": "default", "rope_theta": sliding_theta}
    both = {"full_attention": full["rope_parameters"], "sliding_attention": sliding}
    return {"rope_parameters": both, "layer_types": MIXED}


MODELS |= {
    "qwen2_mixed": ("qwen2", WINDOWS | {"use_sliding_window": True, "max_window_layers": 1}),
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    "gemma3": ("gemma3_text", GEMMA | by_layer_type(rope("linear", factor=4.0), 20.0)),
    "smollm3": (
        "smollm3",
        WINDOWS | {"no_rope_layer_interval": 2, "use_sliding_window": True, "pad_token_id": 0},
    ),
    "phi3": ("phi3", GROUPED | {"sliding_window": 12, "pad_token_id": 0}),
    "phi4": (
        "phi3",
        GROUPED
        | rope("longrope", partial_rotary_factor=0.75, **PHI_FACTORS)
        | ORIGINAL
        | {"tie_word_embeddings": True, "pad_token_id": 0},
    ),
    "olmo2": ("olmo2", GROUPED | rope("default") | {"attention_bias": True}),
    "olmo3": (
        "olmo3",
        WINDOWS | GROUPED | by_layer_type(rope("yarn", factor=4.0, **ORIGINAL), 30.0),
    ),
    "arcee": ("arcee", GROUPED),  # for examples/own_family.py
    "granite": (
        "granite",
        GROUPED
        | {"embedding_multiplier": 3.0, "attention_multiplier": 0.9}
        | {"residual_multiplier": 0.4, "logits_scaling": 0.6},
    ),
}
EXPERTS = GROUPED | {"num_local_experts": 5, "num_experts_per_tok": 3}
DEEPSEEK = {
    **{"num_attention_heads": 4, "num_key_value_heads": 4, "rms_norm_eps": 0.01},
    **{"kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 12, "v_head_dim": 6},
    **{"n_routed_experts": 12, "num_experts_per_tok": 3, "n_group": 4, "topk_group": 2},
    **{"moe_intermediate_size": 8, "first_k_dense_replace": 1, "routed_scaling_factor": 1.7},
    **rope("yarn", factor=4.0, mscale=1.2, mscale_all_dim=0.7, **ORIGINAL),
}
MODELS |= {
    "mixtral": ("mixtral", EXPERTS | {"sliding_window": 12}),
    "qwen3_moe": (
        "qwen3_moe",
        GROUPED
        | {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
        | {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]},
    ),
    "granitemoe": ("granitemoe", MODELS["granite"][1] | EXPERTS),
    "gpt_oss": (
        "gpt_oss",
        EXPERTS
        | rope("yarn", factor=4.0, truncate=False, **ORIGINAL)
        | {"intermediate_size": 64, "head_dim": 12, "sliding_window": 12, "swiglu_limit": 0.8},
    ),
    "deepseek_v2": (
        "deepseek_v2",
        DEEPSEEK | {"q_lora_rank": None, "topk_method": "group_limited_greedy"},
    ),
    "deepseek_v3": ("deepseek_v3", DEEPSEEK | {"q_lora_rank": 24, "attention_bias": True}),
}
DELTA = GROUPED | {
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 6, "linear_conv_kernel_dim": 3},
    **{"linear_key_head_dim": 8, "linear_value_head_dim": 4, "head_dim": 12},
    **{
        "num_hidden_layers": 3,
        "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    },
    **rope("default", partial_rotary_factor=0.5),
}
MROPE = rope("default", partial_rotary_factor=0.5, mrope_section=[1, 1, 1], mrope_interleaved=True)
SHARED = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
SHARED["shared_expert_intermediate_size"] = 12
GEMMA4 = GROUPED | by_layer_type(rope("proportional", partial_rotary_factor=0.4, factor=2.0), 20.0)
GEMMA4 |= {"head_dim": 8, "global_head_dim": 12, "sliding_window": 12, "num_hidden_layers": 2}
GEMMA4 |= {"layer_types": MIXED[:2], "final_logit_softcapping": 3.0}
MODELS |= {
    "qwen3_5": ("qwen3_5_text", DELTA | MROPE | {"attention_bias": True}),
    "qwen3_5_moe": ("qwen3_5_moe_text", DELTA | MROPE | SHARED),
    "qwen3_next": (
        "qwen3_next",
        DELTA | SHARED | {"norm_topk_prob": False, "mlp_only_layers": [1]},
    ),
    "lfm2": (
        "lfm2",
        GROUPED
        | {"num_hidden_layers": 3, "full_attn_idxs": [1], "conv_L_cache": 4, "norm_eps": 0.02}
        | {"block_multiple_of": 8, "block_ffn_dim_multiplier": 1.3},
    ),
    "ministral3": (
        "ministral3",
        GROUPED
        | {"head_dim": 12}
        | rope(
            "yarn", factor=4.0, llama_4_scaling_beta=0.7, mscale=1.0, mscale_all_dim=1.0, **ORIGINAL
        ),
    ),
    "glm4_moe": (
        "glm4_moe",
        GROUPED
        | {name: DEEPSEEK[name] for name in list(DEEPSEEK)[7:-1]}
        | {"head_dim": 12, "use_qk_norm": True, "attention_bias": True, "n_shared_experts": 2},
    ),
    "gemma4_shared": (
        "gemma4_text",
        GEMMA4
        | {"num_hidden_layers": 5, "layer_types": [*MIXED, *MIXED[:2]], "num_kv_shared_layers": 2}
        | {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 64}
        | {"use_double_wide_mlp": True},
    ),
    "gemma4_moe": (
        "gemma4_text",
        GEMMA4
        | {
            "enable_moe_block": True,
            "num_experts": 4,
            "top_k_experts": 2,
            "moe_intermediate_size": 8,
        }
        | {
            "hidden_size_per_layer_input": 0,
            "vocab_size_per_layer_input": 64,
            "attention_k_eq_v": True,
        },
    ),
    "gemma4_unified": (
        "gemma4_unified_text",
        GEMMA4
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "attention_bias": True},
    ),
}
TOWER = dict.fromkeys(("hidden_size", "intermediate_size", "image_size", "patch_size"), 4)
TOWER |= {"num_hidden_layers": 1, "num_attention_heads": 1}
QWEN_TOWER = TOWER | {
    "depth": 1,
    "num_heads": 1,
    "out_hidden_size": 4,
    "num_position_embeddings": 4,
}
WRAPPERS = {
    "gemma3": ("gemma3", {"vision_config": TOWER, "mm_tokens_per_image": 1}),
    "qwen3_5": ("qwen3_5", {"vision_config": QWEN_TOWER}),
    "qwen3_5_moe": ("qwen3_5_moe", {"vision_config": QWEN_TOWER}),
    "ministral3": ("mistral3", {"vision_config": TOWER | {"model_type": "pixtral"}}),
    "lfm2": ("lfm2_vl", {"vision_config": TOWER, "projector_hidden_size": 4}),
    "gemma4_shared": (
        "gemma4",
        {
            "vision_config": TOWER
            | {"num_key_value_heads": 1, "head_dim": 4, "position_embedding_size": 4}
        },
    ),
    "gemma4_unified": ("gemma4_unified", {}),
}
PROMPTS = [
    "The capital of France is",
    "def fibonacci(n):",
    "1",
    "Water boils at a lower temperature on a mountain than at sea level. " * 6 + "The reason is",
    [{"role": "user", "content": "Say hello."}],
]


def fresh(source):
    """A new model each time, since dynamic RoPE remembers the longest input it has seen."""
    options = {"dtype": torch.float32, "attn_implementation": "eager"}  # the others cap no score
    return transformers.AutoModelForCausalLM.from_pretrained(source, **options)


def tiny(folder, family, settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        family, **BASE | {"eos_token_id": 2, "bos_token_id": 1} | settings
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    for key, weight in model.named_parameters():
        # With gains of 1 + 1, a rounding would move a delta net's logits by more than 1e-4.
        offset = "linear_num_key_heads" in settings and "linear_attn" not in key
        weight.normal_(1 if ("norm" in key and not offset) or "scale" in key else 0, 0.2)
        if "q_norm" in key and family.startswith("gemma4"):  # nothing else scales its scores
            weight *= 0.3
    for key, buffer in model.named_buffers():
        if "correction_bias" in key:
            buffer.normal_(0, 0.2)
        if "layer_scalar" in key:
            buffer.normal_(1, 0.2)
    model.to(torch.bfloat16).save_pretrained(folder)

    tokens = torch.randint(3, 64, (1, LENGTH))
    expected = {"tokens": tokens[0], "forward": fresh(folder)(tokens).logits[0]}
    for start in PROMPT_LENS:
        model = fresh(folder)
        out = model(tokens[:, :start])
        logits = [out.logits[0, -1]]
        for index in range(start, LENGTH):
            out = model(tokens[:, index : index + 1], cache=out.cache)
            logits.append(out.logits[0, -1])
        expected[f"cached_{start}"] = torch.stack(logits)
    np.savez(folder / "expected.npz", **{key: value.numpy() for key, value in expected.items()})


def multimodal(name):
    """One of the text models, beside a vision tower."""
    text, (kind, settings) = fresh(HERE / "models" / name), copy.deepcopy(WRAPPERS[name])
    tied = {"tie_word_embeddings": text.config.tie_word_embeddings}
    config = transformers.AutoConfig.for_model(kind, text_config=text.config, **settings, **tied)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    model.model.language_model.load_state_dict(text.model.state_dict())
    model.lm_head.load_state_dict(text.lm_head.state_dict())
    model.to(torch.bfloat16).save_pretrained(HERE / f"{name}_multimodal")


def mxfp4():
    """gpt-oss with random codes and scales for its experts, which transformers widens on a CPU."""
    source, folder = HERE / "models/gpt_oss", HERE / "gpt_oss_mxfp4"
    folder.mkdir(exist_ok=True)
    tensors = safetensors.torch.load_file(source / "model.safetensors")
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        groups = (experts, outputs, inputs // 32)
        tensors[f"{name}_blocks"] = torch.randint(256, (*groups, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(121, 125, groups, dtype=torch.uint8)
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((source / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "mxfp4"}
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    widen = {"quantization_config": transformers.Mxfp4Config(dequantize=True)}
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, **widen).float()
    tokens = torch.tensor(np.load(source / "expected.npz")["tokens"])[None]
    np.savez(folder / "expected.npz", tokens=tokens, logits=model(tokens).logits)


def arcee():
    """The greedy tokens after the prompt of examples/own_family.py."""
    out = fresh(HERE / "arcee").generate(torch.tensor([[1, 2, 3]]), max_new_tokens=8)
    (HERE / "arcee/greedy.json").write_text(f"{out[0, 3:].tolist()}\n")


def training(name):
    """The hidden states, and the gradient of the tokens' summed logprobs, saved as a checkpoint."""
    source, folder = HERE / "models" / name, HERE / "gradients" / name
    model, tokens = fresh(source), torch.tensor(np.load(source / "expected.npz")["tokens"])[None]
    with torch.enable_grad():
        out = model(tokens, labels=tokens, output_hidden_states=True)
        (out.loss * (1 - LENGTH)).backward()
    for weight in model.parameters():
        weight.copy_(weight.grad)
    for key, buffer in model.named_buffers():
        if "layer_scalar" in key:
            buffer.zero_()
    model.save_pretrained(folder)
    np.save(folder / "hidden.npy", torch.cat(out.hidden_states).detach().numpy())


def smollm():
    """Token ids come from tokenizer.json, since AutoTokenizer drops its splitting of digits."""
    model, chat = fresh(SMOLLM), transformers.AutoTokenizer.from_pretrained(SMOLLM)
    tokenizer = tokenizers.Tokenizer.from_file(hf_hub_download(SMOLLM, "tokenizer.json"))
    for penalty, prompt in [*((1.0, prompt) for prompt in PROMPTS), (1.3, PROMPTS[0])]:
        text = prompt
        if not isinstance(prompt, str):
            text = chat.apply_chat_template(prompt, tokenize=False, add_generation_prompt=True)
        ids = torch.tensor([tokenizer.encode(text).ids])
        options = {"max_new_tokens": 32, "do_sample": False, "repetition_penalty": penalty}
        out = model.generate(ids, attention_mask=torch.ones_like(ids), **options)
        new = out[0, ids.shape[1] :].tolist()
        yield {
            "prompt": prompt,
            "repetition_penalty": penalty,
            "prompt_token_ids": ids[0].tolist(),
            "token_ids": new,
            "text": chat.decode(new, skip_special_tokens=True),
        }


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    for name in sys.argv[1:] or MODELS:
        tiny(HERE / name if name == "arcee" else HERE / "models" / name, *MODELS[name])
        if name in (
            "biases",
            "qwen3",
            "mistral",
            "gemma2",
            "olmo3",
            "gpt_oss",
            "deepseek_v2",
            "qwen3_5",
            "gemma4_shared",
        ):
            training(name)
        if name in WRAPPERS:
            multimodal(name)
        if name == "gpt_oss":
            mxfp4()
        if name == "arcee":
            arcee()
    if not sys.argv[1:]:
        (HERE / "smollm2.jsonl").write_text("".join(json.dumps(row) + "\n" for row in smollm()))
