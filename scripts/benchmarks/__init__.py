"""The benchmarks. They use the rigs of the tests. Run them by scripts/benchmark."""
