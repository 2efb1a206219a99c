"""The planners that gather and reduce along the edges of a graph."""
