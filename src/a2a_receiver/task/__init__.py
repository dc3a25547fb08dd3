"""The task record, public task types and shared mutations. This package performs no I/O."""
