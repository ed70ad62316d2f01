"""What several test files, and some benchmarks, share."""
