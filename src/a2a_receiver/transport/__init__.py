"""HTTP requests over an httpx transport, with size limits, deadlines and auth flows."""
