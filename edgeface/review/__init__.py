"""Human review of search results: sightings, the review queue, retention, operators and audit log queries."""
