"""Many embedding tables in one launch: the terms of their gradient, and the update of their rows."""
