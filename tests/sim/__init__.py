"""A whole cluster in one process, under one seed. docs/simulator.md says how to run it and how to add to it."""
