"""The entry point of `python -m a2a_receiver`, which runs the `a2a-receiver` command."""

from .admin.cli.main import main

if __name__ == "__main__":
    raise SystemExit(main())
