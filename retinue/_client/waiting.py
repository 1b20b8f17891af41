import sys

from retinue._operations import waiting

sys.modules[__name__] = waiting
