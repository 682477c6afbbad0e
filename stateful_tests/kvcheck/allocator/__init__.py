"""The allocator layer: its generator, its adapter and its lockstep."""
