"""All code that reaches into uvicorn or grpcio to bound what a client can hold."""
