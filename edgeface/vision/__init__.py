"""Single-image operations: detection, alignment, quality assessment, occlusion classification and embedding."""
