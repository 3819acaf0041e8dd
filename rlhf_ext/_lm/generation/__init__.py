"""Sampling responses: `_sampler` turns texts into ids and back, around any `Generator`."""
