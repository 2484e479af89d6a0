"""Reading clips, cameras and photos as upright RGB images."""
