"""Writing a model in another form: merged, quantised or exported."""
