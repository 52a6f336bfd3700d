"""`python -m feedline`."""

from feedline.cli import main

main(prog_name="feedline")
