"""Measurements of a model: its speed, and the ceilings that bound it."""
