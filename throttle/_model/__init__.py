"""Plain values, which every other folder uses."""
