import sys

from mxfp4._tools.cli import main

sys.exit(main())
