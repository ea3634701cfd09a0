"""Writes tiny drafters for the reference Qwen3 with speculators 0.9, and the logits that they give.

python tests/reference/make_drafters.py [FOLDER...]

Each is trained a little on the target's greedy text, so that some of its drafts are accepted. Given
folders that `jaxllm.drafters.save` wrote, it checks those against the stored logits instead.
"""

import os
import sys
from pathlib import Path

os.environ["TORCHDYNAMO_DISABLE"] = "1"

import numpy as np
import torch
import transformers
from speculators import SpeculatorModel, SpeculatorsConfig, VerifierConfig
from speculators.models import dflash, dspark, eagle3
from speculators.proposals.greedy import GreedyTokenProposalConfig

HERE = Path(__file__).parent
TARGET, PROMPT, LENGTH, DRAFTS = HERE / "models/qwen3", 9, 48, 3
WINDOW = {"use_sliding_window": True, "sliding_window": 7}
EAGLE, FLASH = (
    {"eagle_aux_hidden_state_layer_ids": [0, 1, 2]},
    {"aux_hidden_state_layer_ids": [1, 2]},
)
FLASH |= {"mask_token_id": 5}
# The kind, the layers' config, the options, and whether the vocabulary is smaller.
CASES = {
    "eagle3": ("eagle3", {"model_type": "llama"}, EAGLE | {"fc_norm": True}, True),
    "eagle3_normed": (
        "eagle3",
        WINDOW | {"layer_types": ["sliding_attention"]},
        EAGLE | dict.fromkeys(["norm_before_fc", "norm_before_residual", "norm_output"], True),
        False,
    ),
    "dflash": (
        "dflash",
        WINDOW | {"layer_types": ["sliding_attention", "full_attention"]},
        FLASH | {"block_size": 5},
        False,
    ),
    "dspark": (
        "dspark",
        WINDOW | {"layer_types": ["sliding_attention"]},
        FLASH | {"block_size": 3, "markov_rank": 4, "sliding_window_non_causal": True},
        True,
    ),
}
CLASSES = {
    "eagle3": (eagle3.Eagle3DraftModel, eagle3.Eagle3SpeculatorConfig),
    "dflash": (dflash.DFlashDraftModel, dflash.DFlashSpeculatorConfig),
    "dspark": (dspark.DSparkDraftModel, dspark.DSparkSpeculatorConfig),
}


def greedy_text(target):
    """With the residual stream before each layer and after the last."""
    tokens = torch.tensor(np.load(TARGET / "expected.npz")["tokens"][None, :PROMPT]).long()
    while tokens.shape[1] < LENGTH:
        tokens = torch.cat([tokens, target(tokens).logits[:, -1:].argmax(2)], 1)
    last = []
    target.model.norm.register_forward_pre_hook(lambda _, inputs: last.append(inputs[0]))
    return tokens, [*target(tokens, output_hidden_states=True).hidden_states[:-1], last[0]]


def built(target, tokens, kind, layers, options, smaller):
    vocab = target.config.vocab_size
    sizes = {"hidden_size": target.config.hidden_size, "intermediate_size": 24, "vocab_size": vocab}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "rope_theta": 90.0}
    sizes |= {"num_hidden_layers": len(layers.get("layer_types", [0])), "rms_norm_eps": 1e-3}
    layers = transformers.AutoConfig.for_model(**{"model_type": "qwen3"} | sizes | layers)
    layers._attn_implementation = "eager"
    kept = (torch.arange(vocab) % 3 > 0) | torch.isin(torch.arange(vocab), tokens) | (not smaller)
    common = SpeculatorsConfig(
        algorithm=kind,
        proposal_methods=[GreedyTokenProposalConfig(speculative_tokens=DRAFTS)],
        default_proposal_method="greedy",
        verifier=VerifierConfig(name_or_path=str(TARGET), architectures=[]),
    )
    options = options | {"speculators_config": common, "draft_vocab_size": int(kept.sum())}
    model = CLASSES[kind][0](CLASSES[kind][1](transformer_layer_config=layers, **options))
    model.load_vocab_mappings(kept, kept.nonzero()[:, 0] - torch.arange(kept.sum()))
    model.load_verifier_weights()
    for weight in filter(lambda weight: weight.requires_grad, model.parameters()):
        torch.nn.init.normal_(weight, weight.ndim == 1, 0.2)
    return model


def logits(model, tokens, stream):
    """`[anchors, drafts, vocab]`, for the anchors from 1 up to the last five tokens."""
    taps, found = torch.cat([stream[n] for n in model.target_layer_ids], 2), []
    hook = model.lm_head.register_forward_hook(lambda *call: found.append(call[2][0]))
    count, documents = LENGTH - 6, torch.zeros_like(tokens)
    if isinstance(model, eagle3.Eagle3DraftModel):
        model(taps[:, :-1], tokens[:, 1:], documents[:, 1:], ttt_steps=DRAFTS)
        own = torch.stack(found, 1)[:count]
    else:
        wanted = ((torch.arange(LENGTH) > 0) & (torch.arange(LENGTH) <= count))[None]
        model._backbone_forward(taps, tokens, wanted, stream[-1], documents, max_anchors=count)
        own = found[0].view(count, model.block_size, -1)
        own = own[:, int(not model.config.sample_from_anchor) :][:, :DRAFTS]
        if head := getattr(model, "markov_head", None):
            previous = tokens[0, 1:].unfold(0, DRAFTS, 1)[:count]
            own = own + head.block_bias(prev_token_ids=previous, hidden_states=None)
    hook.remove()
    whole = torch.full((count, DRAFTS, model.verifier_vocab_size), -torch.inf)
    whole[..., slice(None) if model.t2d is None else model.t2d] = own
    return whole


def main():
    torch.manual_seed(0)
    target = transformers.AutoModelForCausalLM.from_pretrained(TARGET, dtype=torch.float32)
    tokens, stream = greedy_text(target.requires_grad_(False))
    for folder in map(Path, sys.argv[1:]):
        model = SpeculatorModel.from_pretrained(folder).float()
        layers = model.config.transformer_layer_config
        layers._attn_implementation = "eager"
        again = type(model)(model.config)
        again.load_state_dict(model.state_dict())
        expected = np.load(HERE / "drafters" / folder.name / "expected.npz")["logits"]
        np.testing.assert_allclose(logits(again, tokens, stream).detach(), expected, atol=1e-4)
        print(f"speculators reads {folder} alike")
    for name, case in CASES.items() if not sys.argv[1:] else ():
        model, wanted = (
            built(target, tokens, *case),
            tokens[0, 2:].unfold(0, DRAFTS, 1)[: LENGTH - 6],
        )
        optimizer = torch.optim.Adam([w for w in model.parameters() if w.requires_grad], 0.01)
        while (found := logits(model, tokens, stream)).argmax(2).eq(wanted).float().mean() < 0.6:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(found.flatten(0, 1), wanted.flatten()).backward()
            optimizer.step()
        model.config.speculators_config.verifier.name_or_path = None
        model.save_pretrained(folder := HERE / "drafters" / name)
        for code in folder.glob("*.py"):
            code.unlink()
        np.savez_compressed(folder / "expected.npz", tokens=tokens[0], logits=found.detach())


if __name__ == "__main__":
    main()
