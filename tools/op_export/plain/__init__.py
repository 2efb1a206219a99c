"""What an exported planner runs on. It runs on each call, with ordinary integers, and its requests take effect at once.

A definition here takes the place of the one in `flag_gems.runtime` that has its name. None uses private API.
"""
