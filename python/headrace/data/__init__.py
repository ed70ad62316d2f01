"""From users' data files to examples."""
