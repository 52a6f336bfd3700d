"""Pipelines, and the processes that run them."""
