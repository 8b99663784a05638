"""What every layer shares: containers, arrays, batching, meshes and packing."""
