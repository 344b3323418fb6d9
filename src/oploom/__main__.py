import sys

from oploom.cli import main

sys.exit(main())
