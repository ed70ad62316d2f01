"""Scoring a model on held-out rows."""
