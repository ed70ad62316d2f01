"""A file of requests, answered as fast as the model allows."""
