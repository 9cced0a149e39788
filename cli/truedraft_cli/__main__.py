import sys

from truedraft_cli.main import main

sys.exit(main())
