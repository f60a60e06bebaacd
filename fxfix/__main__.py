import sys

from fxfix.cli import main

sys.exit(main())
