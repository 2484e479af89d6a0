"""Reading video files: containers, groups of pictures (GOPs), decoders and frame timestamps."""
