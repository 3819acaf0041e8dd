"""How the extension is compiled: used by setup.py, and by the tests for their own builds."""
