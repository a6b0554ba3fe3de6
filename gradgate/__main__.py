"""`python -m gradgate`."""

from gradgate.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
