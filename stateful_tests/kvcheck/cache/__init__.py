"""The cache layer: its generator, what it needs of an engine, and its lockstep."""
