"""The decoder, its families and their weights."""
