"""What the products with a sparse factor share: their planners, their shapes, and compressed tensors."""
