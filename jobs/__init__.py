"""The job store, the scheduling core and the scheduler process."""
