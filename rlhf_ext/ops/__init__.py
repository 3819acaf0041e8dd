"""One module per family of ops. Import the functions from `rlhf_ext` itself."""
