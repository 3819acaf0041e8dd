"""The parts of the adapter for TRL."""
