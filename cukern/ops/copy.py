"""The copy kernel: no op, but the yardstick that the ops are timed against."""

from cukern.runtime.declaration import built_in

COPY = built_in("copy.cu", "copy", {"source": "const float*", "target": "float*", "size": "i64"})
