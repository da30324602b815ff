"""`slipstream chat`: a client of a running server."""
