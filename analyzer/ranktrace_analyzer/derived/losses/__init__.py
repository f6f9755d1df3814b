"""The loss of each micro-batch and of each sample, and what stands out among them."""
