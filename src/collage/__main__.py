import sys

from collage.cli.main import main

sys.exit(main())
