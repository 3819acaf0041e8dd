"""`rlhf-ext bench`, and the parts of it that benchmarks/ builds on."""
