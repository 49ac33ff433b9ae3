"""Runs hpsearch from a checkout: python main.py search_config=gpt3/7b"""

import sys

if sys.version_info < (3, 11):  # noqa: UP036
    sys.exit("hpsearch needs Python 3.11 or newer.")

from hpsearch.cli import main

if __name__ == "__main__":
    try:
        sys.exit(main())
    except ModuleNotFoundError as error:
        print(f"error: {error.name} is not installed. Run `pip install -e .` here, or `make run`.", file=sys.stderr)
        sys.exit(2)
