"""Training in several processes, which torchrun starts."""
