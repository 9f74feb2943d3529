"""Everything that touches Ray. `ray_compat.py` holds all that relies on Ray's private names."""
