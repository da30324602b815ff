"""Hugging Face checkpoints that other libraries have quantized."""
