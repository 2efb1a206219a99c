"""What `python -m flag_gems` can do."""
