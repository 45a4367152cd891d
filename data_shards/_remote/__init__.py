"""Sets behind a URL."""
