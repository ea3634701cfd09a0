"""Checks that transformers loads what jaxllm exports, and gives the original's logits.

It needs torch, which the tests do not: python check_export.py ORIGINAL EXPORTED
"""

import sys

import torch
import transformers


def logits(source):
    load = transformers.AutoModelForCausalLM.from_pretrained
    model, report = load(source, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values()), report
    with torch.no_grad():
        return model(torch.arange(3, 51)[None]).logits


if __name__ == "__main__":
    assert torch.equal(*map(logits, sys.argv[1:3]))
    print("equal")
