"""A clip's start time, camera and location, from its file name and container tags."""
