"""What a decoder is built from: attention, MLPs, experts, norms, RoPE and the LM head."""
