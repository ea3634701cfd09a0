"""The decoder and its families: their configuration, layers and weights."""
