"""Data that is made while training runs: live streams, replay tables and variables."""
