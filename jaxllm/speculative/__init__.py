"""Speculative decoding: drafters, and the rule that accepts their drafts."""
