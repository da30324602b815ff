"""Data parallelism: independent replicas, a process each, and the router in front of them."""
