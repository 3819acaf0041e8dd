"""Models of transformers: loading, probing, adapting, running and saving them."""
