import sys

from cfsql.cli import main

sys.exit(main())
