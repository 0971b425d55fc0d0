"""``python -m ep_ops train`` and ``python -m ep_ops check``."""

import sys

from ep_ops.cli import main

if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
