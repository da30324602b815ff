"""Tool calls and reasoning: their grammar, and their parser."""
