"""Sampling responses: `_sampler` turns texts into ids and back, around any `Generator`.

Ours is `_generator`, which calls `_prefill` and then `_decode` until `_stopping` says to end.
"""
