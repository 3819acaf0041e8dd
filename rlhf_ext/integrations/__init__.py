"""Adapters for other trainers, a module each. Importing this package imports none of them.

An adapter gives its host's own results, and hands the host any call that it cannot serve.
"""
