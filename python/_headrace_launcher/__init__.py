"""The `headrace` script. It is outside the package, so that it can report a failed import of it."""

import sys


def main() -> int:
    try:
        from headrace.cli import main as run
    except ImportError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return run()
