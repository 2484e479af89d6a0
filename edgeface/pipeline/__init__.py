"""The pipeline that converts one source's frames to recognitions. It does no I/O."""
