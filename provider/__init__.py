"""poolform's Pulumi resource plugin."""
