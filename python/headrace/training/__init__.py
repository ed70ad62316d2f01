"""The front of a training run: its plan, its inputs, its events and its processes."""
