"""Python runs this at start-up, because `ranktrace record` puts its folder first on PYTHONPATH.

Any Python may run it, so it keeps to syntax that Python 2 accepts.
"""

import os
import sys

if sys.version_info >= (3, 10) and os.environ.get("RANKTRACE"):
    __import__("_ranktrace_tripwire")
    del sys.modules["_ranktrace_tripwire"]

# Step aside for the sitecustomize that this one hides. If there is none, Python expects the ImportError.
_HERE = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
del sys.modules["sitecustomize"]
__import__("sitecustomize")
