"""The parts of the adapter for verl."""
