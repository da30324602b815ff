"""What a measurement finds, and the files that keep it."""
