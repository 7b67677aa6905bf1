"""`python -m distlearn` is the `distlearn` command."""

from distlearn.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
