"""Where jobs run: in worker processes on this machine, or on a cluster's."""
