"""Continuous batching on the host: requests, pages and scheduling."""
