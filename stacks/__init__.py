"""From a spec to machines: the intent, the Pulumi program, plans, and making workers ready."""
