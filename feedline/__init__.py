"""Feedline feeds training jobs."""
