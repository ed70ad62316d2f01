"""`headrace export --gguf`: a model as llama.cpp and Ollama read it."""
