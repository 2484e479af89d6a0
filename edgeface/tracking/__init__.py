"""Face tracking in video, and selection of the best observations of each track."""
