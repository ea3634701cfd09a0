"""Hugging Face and converted checkpoints, in and out."""
