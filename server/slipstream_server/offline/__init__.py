"""The front end for Python, which opens no port."""
