import sys

from ovsgg_jax.tables import main

sys.exit(main())
