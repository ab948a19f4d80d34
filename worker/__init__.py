"""What runs on a node. Needs only Python and Ray there, and imports nothing else of poolform."""
