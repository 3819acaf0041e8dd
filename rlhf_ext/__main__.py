"""`python -m rlhf_ext`, which is how launchers start the command."""

from rlhf_ext._cli import main

if __name__ == "__main__":
    raise SystemExit(main())
