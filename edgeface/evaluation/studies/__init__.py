"""Published evaluation protocols, run on the user's photos or clips."""
