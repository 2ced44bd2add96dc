"""The OpenAI-compatible server: an HTTP front end, and the embedded engine in its own process."""
