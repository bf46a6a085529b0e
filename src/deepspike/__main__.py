import sys

from deepspike.cli import main

sys.exit(main())
