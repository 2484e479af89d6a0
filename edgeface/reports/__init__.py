"""Files for people to view: case reports, entries' excerpts and annotated copies of clips."""
