"""The cases on which each adapter is compared with its trainer, when it is imported."""
