"""Background job execution, coordinated between processes by leases."""
