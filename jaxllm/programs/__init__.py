"""Compiles each program once: in the background if it can, and for all later processes."""
