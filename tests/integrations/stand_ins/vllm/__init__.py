"""Only names, so that OpenRLHF imports without a GPU. No test calls any of them."""

SamplingParams = None
