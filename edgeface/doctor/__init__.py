"""Installation diagnostics, whose output is safe to share in public."""
