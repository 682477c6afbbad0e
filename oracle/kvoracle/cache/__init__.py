"""The cache layer: request rows, eviction floors and cached prefixes, above the allocator."""
