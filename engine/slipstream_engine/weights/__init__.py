"""Shards a model's weights over a mesh, and loads them onto the devices."""
