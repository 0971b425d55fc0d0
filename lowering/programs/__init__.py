"""From a user's function to an activation program (``translate``), and from that to a kernel's code (``derive``)."""
