"""The cases on which each adapter is compared with a release of its trainer that is new to us."""
