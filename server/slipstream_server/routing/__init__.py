"""Chooses a replica for each request, and holds a front end's connections to the replicas."""
