"""What all commands share: users' files, output files, progress and environment variables."""
