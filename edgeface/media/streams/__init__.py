"""Reading live sources: network streams, V4L2 devices and pipes."""
