"""The options of the server, and the flags that follow from them."""
