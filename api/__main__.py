"""Makes `python -m kernelfarm` the same as the `kernelfarm` command."""

from .cli.main import main

main()
