"""The OpenAI API over a loaded model."""
