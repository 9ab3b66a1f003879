import sys

from evtc.tools.cli import main

sys.exit(main())
