"""``python -m panet_cli``, for a checkout that is not installed."""

import sys

from . import main

if __name__ == "__main__":
    sys.exit(main())
