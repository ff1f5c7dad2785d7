"""Every use of a private torch API in this package, each with its reason: what a new release may break.

It imports nothing else of this package.
"""

from fx_passes._torch_private.execution import *  # noqa: F403
from fx_passes._torch_private.graphs import *  # noqa: F403
from fx_passes._torch_private.modules import *  # noqa: F403
from fx_passes._torch_private.shared_module import *  # noqa: F403
