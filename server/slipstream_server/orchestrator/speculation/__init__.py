"""Speculative decoding: guess a sequence's next tokens, and verify them all in one step.

A draft of k tokens makes a span of 1 + k tokens with 1 + k ordinary rows. A row counts if the rows
before it drew the draft. A draw does not depend on its step, so the answer does not change.
"""
