"""Sentence embeddings, from BERT-style models in the folders of sentence-transformers."""
