"""Loads a model, checks it on the device, and falls back if the device refuses it."""
