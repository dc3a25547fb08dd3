"""The clock, waiting and concurrency, for blocking applications and for asyncio applications."""
