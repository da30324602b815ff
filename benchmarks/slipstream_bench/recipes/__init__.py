"""Recipes, which name all that a figure depends on."""
