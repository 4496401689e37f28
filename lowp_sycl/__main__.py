import sys

from lowp_sycl.cli.main import main

sys.exit(main())
