"""What the benchmarks share: the harness, the workloads and the peers."""
