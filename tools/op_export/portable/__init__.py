"""Operators written for upstream, where ours are too large to send: plain Triton 3.1, and no private API.

They run here as they will there. An export takes a function of `operators` and all that it reaches.
"""
