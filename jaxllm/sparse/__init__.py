"""Sparse policies: which prompt tokens to keep, and which of them each step reads."""
