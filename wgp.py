"""Starts Reelwright from a checkout. The installed command `reelwright` is the same program."""

from reelwright.cli.main import main

if __name__ == "__main__":
    main()
