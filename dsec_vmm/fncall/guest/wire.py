"""What the host and the keeper say, on the keeper's stdin and stdout.

The keeper sends `READY`, the host sends `CALL`, the keeper sends one answer, and so on. A keeper that cannot
vouch for its container exits instead of sending `READY`. Both ends come from one release of dsec.
"""

import struct

MAX_OUTPUT = 64 << 10
MAX_TEXT = 64 << 10
"""The most characters in a traceback."""

ORDER = struct.Struct("<BId")
"""From the host: a kind, the size of what follows, and the time limit."""

CALL = 1  # then JSON: [source, function, args, kwargs]
CANCEL = 2  # ignored if the call has ended

REPORT = struct.Struct("<BIIq")
"""From the keeper: a kind, the sizes of the body and of the output that follow, and a number."""

READY = 1  # the number is the bytes of memory that the preloaded modules hold
REFUSED = 2  # instead of the first READY; the body says what is wrong with the image or a module
ANSWERED = 3  # the body is the runner's answer
EXITED = 4  # the number is a wait status
STOPPED = 5  # it timed out, or was cancelled
OVERSIZED = 6

LENGTH = struct.Struct("<Q")
"""Comes before a runner's answer. That is one of the next three bytes, then JSON."""

VALUE = b"v"
EXCEPTION = b"e"  # [message, traceback]
NO_MEMORY = b"m"  # the same

NUMBER = struct.Struct("<q")
"""The pid of a runner when it is ready, and its wait status from the zygote when all that it started is gone."""
