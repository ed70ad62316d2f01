"""From prompts and settings to the engine's requests, and from its tokens to answers."""
