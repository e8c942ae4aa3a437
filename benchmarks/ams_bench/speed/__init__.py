"""`ams bench`: this package beside its peers, timed in turn within one process."""
