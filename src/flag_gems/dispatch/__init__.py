"""Decides, for each call, between our function and PyTorch's."""
