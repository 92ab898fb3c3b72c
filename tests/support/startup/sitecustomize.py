"""Python runs this first in each process of a proxy that has injections, as the rig puts this folder on its path."""

import gc

from tests.support import injections

gc.disable()  # as weproxy.starting does next, since collecting slows the imports
injections.apply_from_environment()
