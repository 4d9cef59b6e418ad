import sys

from accel.tools.cli import main

sys.exit(main())
