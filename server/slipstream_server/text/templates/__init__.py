"""Chat templates, which turn messages and tools into a prompt."""
