"""``python -m paddle_qat``."""

import sys

from ._command.cli import main

if __name__ == "__main__":
    sys.exit(main())
