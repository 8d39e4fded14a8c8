"""`python -m router`, the same as `mlx-swap`."""

from router.cli import main

main()
