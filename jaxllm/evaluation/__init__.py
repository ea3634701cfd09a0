"""Measurements of a model: its quality, its speed, and the ceilings that bound that."""
