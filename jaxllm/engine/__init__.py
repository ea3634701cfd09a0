"""Continuous batching on the host: requests, pages, scheduling and text."""
