"""Places the replicas on devices, and starts and stops the processes of a server."""
