"""Times Feedline beside its peers: `python -m benchmarks --help`."""
