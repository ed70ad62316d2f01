"""The pieces of scripts/gpu-check."""
