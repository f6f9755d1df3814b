"""Python runs this at start-up, because `ranktrace record` puts its folder first on PYTHONPATH.

Any Python may run it, so it keeps to syntax that Python 2 accepts.
"""

import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))

if sys.version_info >= (3, 10) and any(map(os.environ.get, ("RANKTRACE", "OMPI_RANKTRACE", "PYTHON_RANKTRACE"))):
    sys.path.append(os.path.dirname(os.path.dirname(_HERE)))
    __import__("_ranktrace_tripwire")
    del sys.modules["_ranktrace_tripwire"], sys.path[-1]

# Step aside for the sitecustomize that this one hides. If there is none, Python expects the ImportError.
sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
del sys.modules["sitecustomize"]
__import__("sitecustomize")
