"""Turns one operator into a pull request for upstream FlagGems."""
