import sys

from evtc.cli import main

sys.exit(main())
