"""The pictures of the page and of runs."""
