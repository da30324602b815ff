"""All code that relies on the insides of uvicorn or grpcio, mostly to bound what a client can hold.

tests/server/api/guards lists what it relies on, and fails when an upgrade changes any of that.
"""
