"""The spec and the job file as types, and how they are read. Imports nothing else of poolform."""
