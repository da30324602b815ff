"""Recipes: TOML files that describe a benchmark completely."""
